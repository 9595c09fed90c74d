/* A vector of LANES floats, and elementary functions on it to float precision. NaN stays NaN. */
#include <stdint.h>

/* A vector is made of quads of floats. Shuffling within quads, or whole quads, takes one quick instruction. */
#define PAIRS(n) n, n + LANES, n + 1, n + 1 + LANES
#define QUADS(n) n, n + 1, n + 2, n + 3, n + LANES, n + LANES + 1, n + LANES + 2, n + LANES + 3
#if LANES == 16
#define ZIP_WITHIN(n) PAIRS(n), PAIRS(n + 4), PAIRS(n + 8), PAIRS(n + 12)
#define ZIP_ACROSS(n) QUADS(n), QUADS(n + 4)
#elif LANES == 8
#define ZIP_WITHIN(n) PAIRS(n), PAIRS(n + 4)
#define ZIP_ACROSS(n) QUADS(n)
#else
#define ZIP_WITHIN(n) PAIRS(n)
#define ZIP_ACROSS(n) 0, 1, 2, 3 /* never used */
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

typedef float Vector __attribute__((vector_size(4 * LANES), may_alias));
typedef int32_t Mask __attribute__((vector_size(4 * LANES)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));

#define AT(pointer) (*(Vector *)(pointer))

INLINE Vector all(float value) { return value - (Vector){0}; }
INLINE Vector where(Mask mask, Vector yes, Vector no) { return (Vector)((mask & (Mask)yes) | (~mask & (Mask)no)); }
INLINE Vector at_least(Vector x, float low) { return where(x < low, all(low), x); }
INLINE Vector at_most(Vector x, float high) { return where(x > high, all(high), x); }
INLINE Vector absolute(Vector x) { return (Vector)((Bits)x & 0x7FFFFFFFu); }
INLINE Vector sign(Vector x, float of_zero) { return where(x == 0, all(of_zero), where(x > 0, all(1), all(-1))); }
INLINE int64_t vectors_for(int64_t floats) { return (floats + LANES - 1) / LANES; }

INLINE void clear(float *numbers, int64_t count) {
    for (int64_t at = 0; at < count; at += LANES) AT(numbers + at) = (Vector){0};
}

INLINE Vector column_of(const float *cells, int64_t columns, const int64_t row[LANES]) {
    Vector found = {0};
    UNROLL for (int lane = 0; lane < LANES; lane++) found[lane] = cells[row[lane] * columns];
    return found;
}

INLINE Vector square_root(Vector x) {
#if __has_builtin(__builtin_elementwise_sqrt)
    return __builtin_elementwise_sqrt(x);
#else
    for (int lane = 0; lane < LANES; lane++) x[lane] = __builtin_sqrtf(x[lane]);
    return x;
#endif
}

#define ZIP(a, b, how, half) __builtin_shufflevector(a, b, how(half))

INLINE float total(Vector x) {
    UNROLL for (int left = LANES; left > 4; left /= 2) x = ZIP(x, x, ZIP_ACROSS, 0) + ZIP(x, x, ZIP_ACROSS, LANES / 2);
    return (x[0] + x[2]) + (x[1] + x[3]);
}

/* exp(x) - 1 for |x| < 0.35, by its series. */
INLINE Vector small_expm1(Vector x) {
    Vector sum = all(1.0f / 5040);
    const float terms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1};
    UNROLL for (int term = 0; term < 6; term++) sum = sum * x + terms[term];
    return sum * x;
}

INLINE Vector exponential(Vector x) {
    const float rounder = 0x1.8p23f; /* adding it leaves the nearest whole number in the low bits */
    x = at_most(at_least(x, -86), 89);
    Vector rounded = x * 1.44269504f + rounder;
    Vector twos = rounded - rounder;
    Vector rest = x - twos * 0.693359375f + twos * 2.12194440e-4f; /* log 2, in two parts */
    Vector half_power = (Vector)(((Bits)rounded + 126u) << 23);
    return (2 * small_expm1(rest) + 2) * half_power;
}

INLINE Vector exponential_minus_one(Vector x) { return where(absolute(x) < 0.35f, small_expm1(x), exponential(x) - 1); }

/* log(1 + x) for x from -0.5 to 1, by the series of 2 atanh. */
INLINE Vector small_log1p(Vector x) {
    Vector ratio = x / (x + 2), sum = all(1.0f / 13);
    UNROLL for (int odd = 11; odd > 0; odd -= 2) sum = sum * (ratio * ratio) + 1.0f / (float)odd;
    return 2 * ratio * sum;
}

INLINE Vector logarithm(Vector x) {
    Mask twos = (Mask)((Bits)x - 0x3F3504F3u) >> 23; /* leaves a factor between the roots of 1/2 and 2 */
    Vector factor = (Vector)((Bits)x - ((Bits)twos << 23));
    Vector found = small_log1p(factor - 1) + __builtin_convertvector(twos, Vector) * 0.693147181f;
    return where((x > 0) & (x < __builtin_inff()), found, all(__builtin_nanf("")));
}

INLINE Vector sigmoid(Vector x) { return 1 / (1 + exponential(-x)); }
INLINE Vector softplus(Vector x) { return at_least(x, 0) + small_log1p(exponential(-absolute(x))); }

INLINE Vector hyperbolic_tangent(Vector x) {
    Vector grown = exponential_minus_one(2 * at_most(x, 20));
    return grown / (grown + 2);
}

/* The standard normal distribution function. Abramowitz and Stegun, 7.1.26. */
INLINE Vector normal_cdf(Vector x) {
    Vector t = 1 / (1 + 0.231641888f * absolute(x));
    Vector series = t * (0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
    Vector tail = 0.5f * series * exponential(-0.5f * x * x);
    return where(x < 0, tail, 1 - tail);
}
