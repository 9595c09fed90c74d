/* Matrix products, in which nearly all the time goes, and transposition. */

/* A tile's sums stay in registers, of which AVX-512 and NEON have 32 and the others 16. */
#if defined(__AVX512F__) || defined(__aarch64__)
#define TILE_LINES 8
#else
#define TILE_LINES 6
#endif

/* Lines of whole vectors. */
typedef struct {
    float *data;
    int64_t pitch;
} Matrix;

/* Single numbers in any layout: number (line, step) is at data[line * line_stride + step * step_stride]. */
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

/* `lines` and `width` are constants where this is inlined. */
INLINE void multiply_tile(const Product *product, int64_t line, int64_t column, int lines, int width) {
    const Factors left = product->left;
    const float *factors = left.data + line * left.line_stride;
    const float *right = product->right.data + column;
    Vector sums[TILE_LINES][2];
    UNROLL for (int i = 0; i < lines; i++) sums[i][0] = sums[i][1] = all(product->start ? product->start[line + i] : 0);
    for (int64_t step = 0; step < product->steps; step++) {
        UNROLL for (int i = 0; i < lines; i++) {
            Vector factor = all(factors[i * left.line_stride + step * left.step_stride]);
            UNROLL for (int j = 0; j < width; j++) sums[i][j] += factor * AT(right + step * product->right.pitch + j * LANES);
        }
    }
    const Matrix out = product->out;
    UNROLL for (int i = 0; i < lines; i++) {
        UNROLL for (int j = 0; j < width; j++) AT(out.data + (line + i) * out.pitch + column + j * LANES) = sums[i][j];
    }
}

INLINE void multiply_panel(const Product *product, int64_t lines, int64_t column, int width) {
    int64_t line = 0;
    for (; line + TILE_LINES <= lines; line += TILE_LINES) multiply_tile(product, line, column, TILE_LINES, width);
    for (; line + 4 <= lines; line += 4) multiply_tile(product, line, column, 4, width);
    for (; line < lines; line++) multiply_tile(product, line, column, 1, width);
}

/* out = start + left @ right, for `lines` lines of `vectors` vectors. */
static void multiply(Product product, int64_t lines, int64_t vectors) {
    int64_t vector = 0;
    for (; vector + 2 <= vectors; vector += 2) multiply_panel(&product, lines, vector * LANES, 2);
    if (vector < vectors) multiply_panel(&product, lines, vector * LANES, 1);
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
