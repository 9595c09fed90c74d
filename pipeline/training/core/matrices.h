/* Matrix products, in which nearly all the time goes, and transposition. */

/* A tile's sums stay in registers, of which AVX-512 and NEON have 32 and the others 16. */
#if defined(__AVX512F__) || defined(__aarch64__)
#define TILE_LINES 8
#else
#define TILE_LINES 6
#endif
#define TILE_VECTORS 4 /* of a single line, which would otherwise wait for its own sums */

/* Lines of whole vectors. */
typedef struct {
    float *data;
    int64_t pitch;
} Matrix;

/* Single numbers: (line, step) is at data[line * line_stride + step * step_stride]. One of the strides is 1. */
typedef struct {
    const float *data;
    int64_t line_stride, step_stride;
} Factors;

typedef struct {
    Matrix out;
    Factors left;
    Matrix right;
    int64_t steps;
    const float *start; /* of each line's sums; or NULL */
} Product;

/* `lines` and `width` are constants where this is inlined, and so is one of the factors' strides. */
INLINE void multiply_tile(const Product *product, Factors left, int64_t line, int64_t column, int lines, int width) {
    const float *factors[TILE_LINES], *right = product->right.data + column;
    Vector sums[TILE_LINES][TILE_VECTORS];
    UNROLL for (int i = 0; i < lines; i++) {
        factors[i] = left.data + (line + i) * left.line_stride;
        UNROLL for (int j = 0; j < width; j++) sums[i][j] = all(product->start ? product->start[line + i] : 0);
    }
    _Pragma("GCC unroll 1") for (int64_t step = 0; step < product->steps; step++, right += product->right.pitch) {
        UNROLL for (int i = 0; i < lines; i++) {
            Vector factor = all(factors[i][step * left.step_stride]);
            UNROLL for (int j = 0; j < width; j++) sums[i][j] += factor * AT(right + j * LANES);
        }
    }
    const Matrix out = product->out;
    UNROLL for (int i = 0; i < lines; i++) {
        UNROLL for (int j = 0; j < width; j++) AT(out.data + (line + i) * out.pitch + column + j * LANES) = sums[i][j];
    }
}

/* Some lines of the product, in tiles as wide as they allow. */
INLINE void multiply_band(const Product *product, Factors left, int64_t line, int lines, int64_t vectors) {
    int64_t vector = 0;
    if (lines == 1) {
        for (; vector + TILE_VECTORS <= vectors; vector += TILE_VECTORS) multiply_tile(product, left, line, vector * LANES, 1, TILE_VECTORS);
    }
    for (; vector + 2 <= vectors; vector += 2) multiply_tile(product, left, line, vector * LANES, lines, 2);
    if (vector < vectors) multiply_tile(product, left, line, vector * LANES, lines, 1);
}

INLINE void multiply_bands(const Product *product, Factors left, int64_t lines, int64_t vectors) {
    int64_t line = 0;
    for (; line + TILE_LINES <= lines; line += TILE_LINES) multiply_band(product, left, line, TILE_LINES, vectors);
    for (; line + 4 <= lines; line += 4) multiply_band(product, left, line, 4, vectors);
    for (; line < lines; line++) multiply_band(product, left, line, 1, vectors);
}

/* out = start + left @ right, for `lines` lines of `vectors` vectors. */
static void multiply(Product product, int64_t lines, int64_t vectors) {
    const Factors left = product.left;
    if (left.line_stride == 1) multiply_bands(&product, (Factors){left.data, 1, left.step_stride}, lines, vectors);
    else multiply_bands(&product, (Factors){left.data, left.line_stride, 1}, lines, vectors);
}

/* Zipping two halves of some lines, once for each bit of an index, transposes them: first floats, then quads. */
INLINE void transpose_block(Vector block[LANES]) {
    Vector zipped[LANES];
    UNROLL for (int left = 4; left > 1; left /= 2) {
        UNROLL for (int i = 0; i < LANES; i += 2) {
            const int first = i / 4 * 4 + i % 4 / 2;
            zipped[i] = ZIP(block[first], block[first + 2], ZIP_WITHIN, 0);
            zipped[i + 1] = ZIP(block[first], block[first + 2], ZIP_WITHIN, 2);
        }
        UNROLL for (int i = 0; i < LANES; i++) block[i] = zipped[i];
    }
    UNROLL for (int left = LANES; left > 4; left /= 2) {
        UNROLL for (int i = 0; i < LANES / 2; i++) {
            const int place = i / 4 * 8 + i % 4;
            zipped[place] = ZIP(block[i], block[i + LANES / 2], ZIP_ACROSS, 0);
            zipped[place + 4] = ZIP(block[i], block[i + LANES / 2], ZIP_ACROSS, LANES / 2);
        }
        UNROLL for (int i = 0; i < LANES; i++) block[i] = zipped[i];
    }
}

static void transpose(Matrix out, Matrix in, int64_t lines, int64_t vectors) {
    for (int64_t line = 0; line < lines; line += LANES) {
        for (int64_t column = 0; column < vectors * LANES; column += LANES) {
            Vector block[LANES];
            UNROLL for (int i = 0; i < LANES; i++) block[i] = AT(in.data + (line + i) * in.pitch + column);
            transpose_block(block);
            UNROLL for (int i = 0; i < LANES; i++) AT(out.data + (column + i) * out.pitch + line) = block[i];
        }
    }
}

static void sum_each_line(float *sums, Matrix in, int64_t lines, int64_t vectors) {
    for (int64_t line = 0; line < lines; line += LANES) {
        Vector block[LANES] = {0}, sum = {0};
        for (int64_t column = 0; column < vectors * LANES; column += LANES) {
            UNROLL for (int i = 0; i < LANES; i++) block[i] += AT(in.data + (line + i) * in.pitch + column);
        }
        transpose_block(block);
        UNROLL for (int i = 0; i < LANES; i++) sum += block[i];
        AT(sums + line) = sum;
    }
}
