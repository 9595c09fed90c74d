/* The processor's widest vector of floats, and elementary functions on it to float precision. NaN stays NaN. */
#include <stdint.h>

#if defined(__AVX512F__)
#define LANES 16
#define ZIP(n) n, n + 16, n + 1, n + 17, n + 2, n + 18, n + 3, n + 19, n + 4, n + 20, n + 5, n + 21, n + 6, n + 22, n + 7, n + 23
#elif defined(__AVX2__)
#define LANES 8
#define ZIP(n) n, n + 8, n + 1, n + 9, n + 2, n + 10, n + 3, n + 11
#else
#define LANES 4
#define ZIP(n) n, n + 4, n + 1, n + 5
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

INLINE Vector square_root(Vector x) {
#if __has_builtin(__builtin_elementwise_sqrt)
    return __builtin_elementwise_sqrt(x);
#else
    for (int lane = 0; lane < LANES; lane++) x[lane] = __builtin_sqrtf(x[lane]);
    return x;
#endif
}

INLINE Vector zip_low(Vector a, Vector b) { return __builtin_shufflevector(a, b, ZIP(0)); }
INLINE Vector zip_high(Vector a, Vector b) { return __builtin_shufflevector(a, b, ZIP(LANES / 2)); }

INLINE float total(Vector x) {
    UNROLL for (int left = LANES; left > 1; left /= 2) x = zip_low(x, x) + zip_high(x, x);
    return x[0];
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
