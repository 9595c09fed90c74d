/* Each layer's forward pass, and its backward pass, which writes the gradient of its input to `into` unless NULL. */

/* `row` is the first of a vector's rows, and `at` that vector's place in a layer's matrices. */
#define FOR_ROWS(batch) for (int64_t row = 0; row < (batch).vectors * LANES; row += LANES)
#define FOR_UNITS(layer, batch) for (int64_t unit = 0, at = row; unit < (layer)->units; unit++, at += (batch).pitch)
#define ALONG_UNIT(batch) for (int64_t row = 0, at = unit * (batch).pitch; row < (batch).vectors * LANES; row += LANES, at += LANES)

typedef struct {
    Vector value, slope;
} Point;

static void dense_forward(const Layer *layer, const Layer *source, Batch batch) {
    Factors kernel = {layer->weight->value, layer->unit_stride, layer->input_stride};
    Product product = {{layer->output, batch.pitch}, kernel, {source->output, batch.pitch}, source->units, layer->bias->value};
    multiply(product, layer->units, batch.vectors);
}

/* Sums over the batch of products of a line of `down` and one of `across`, whose units lie along the kernel's lines. */
static void kernel_gradient(Matrix out, const float *down, int64_t lines, float *across, int64_t units, float *spare, Batch batch) {
    Matrix by_row = {spare, out.pitch};
    transpose(by_row, (Matrix){across, batch.pitch}, units, batch.vectors);
    multiply((Product){out, {down, batch.pitch, 1}, by_row, batch.rows, 0}, lines, vectors_for(units));
}

static void dense_backward(const Layer *layer, const Layer *source, float *into, float *spare, Batch batch) {
    Matrix gradient = {layer->gradient, batch.pitch};
    float *of_kernel = layer->weight->gradient;
    if (of_kernel && layer->unit_stride == 1) {
        Matrix out = {of_kernel, layer->input_stride};
        kernel_gradient(out, source->output, source->units, layer->gradient, layer->units, spare, batch);
    } else if (of_kernel) {
        Matrix out = {of_kernel, layer->unit_stride};
        kernel_gradient(out, layer->gradient, layer->units, source->output, source->units, spare, batch);
    }
    if (layer->bias->gradient) sum_each_line(layer->bias->gradient, gradient, layer->units, batch.vectors);
    if (into) {
        Factors kernel = {layer->weight->value, layer->input_stride, layer->unit_stride};
        multiply((Product){{into, batch.pitch}, kernel, gradient, layer->units, 0}, source->units, batch.vectors);
    }
}

INLINE Point activate(int activation, Vector x, float parameter, float kink) {
    const float selu_alpha = 1.67326324f, selu_scale = 1.05070098f;
    Vector y, slope, grown, share;
    switch (activation) {
    case RELU:
        slope = where(x > kink, all(1), all(parameter));
        return (Point){x * slope, slope};
    case ELU:
        y = parameter * exponential_minus_one(x);
        return (Point){where(x > kink, x, y), where(x > kink, all(1), y + parameter)};
    case SELU:
        y = selu_alpha * exponential_minus_one(x);
        return (Point){selu_scale * where(x > kink, x, y), selu_scale * where(x > kink, all(1), y + selu_alpha)};
    case TANH:
        y = hyperbolic_tangent(x);
        return (Point){y, 1 - y * y};
    case SIGMOID:
        y = sigmoid(x);
        return (Point){y, y * (1 - y)};
    case SOFTPLUS:
        return (Point){softplus(x), sigmoid(x)};
    case SOFTSIGN:
        y = 1 / (1 + absolute(x));
        return (Point){x * y, y * y};
    case SILU:
        y = sigmoid(x);
        return (Point){x * y, y * (1 + x * (1 - y))};
    case GELU:
        y = normal_cdf(x);
        return (Point){x * y, y + x * 0.398942280f * exponential(-0.5f * x * x)};
    case MISH: /* tanh(softplus(x)) is 1 - 2 / ((1 + exp(x))^2 + 1) */
        grown = exponential(at_most(x, 20));
        share = 1 / (grown * (grown + 2) + 2);
        y = grown * (grown + 2) * share;
        return (Point){x * y, y + 4 * x * (grown * share) * ((grown + 1) * share)};
    default:
        y = exponential(x);
        return (Point){y, y};
    }
}

INLINE void activate_all(int activation, Layer layer, const float *in, Batch batch) {
    const float kink = layer.right_at_zero ? -0x1p-126f : 0, parameter = (float)layer.parameter;
    for (int64_t unit = 0; unit < layer.units; unit++) {
        ALONG_UNIT(batch) {
            Point point = activate(activation, AT(in + at), parameter, kink);
            AT(layer.output + at) = point.value;
            AT(layer.kept + at) = point.slope;
        }
    }
}

/* The log of the sum of the exponentials of `layer`'s units, less their largest, which is returned in `top`. */
INLINE Vector log_sum_exp(const Layer *layer, int64_t row, Vector *top, Batch batch) {
    Vector sum = {0};
    *top = AT(layer->output + row);
    FOR_UNITS(layer, batch) *top = where(AT(layer->output + at) > *top, AT(layer->output + at), *top);
    FOR_UNITS(layer, batch) sum += exponential(AT(layer->output + at) - *top);
    return logarithm(sum);
}

static void activation_forward(const Layer *layer, const Layer *source, Batch batch) {
    if (layer->activation == SOFTMAX) {
        FOR_ROWS(batch) {
            Vector top, log_sum = log_sum_exp(source, row, &top, batch);
            FOR_UNITS(layer, batch) AT(layer->output + at) = exponential(AT(source->output + at) - top - log_sum);
        }
    } else if (layer->activation == RELU) { /* a loop of its own, since choosing would take longer than it does */
        activate_all(RELU, *layer, source->output, batch);
    } else if (layer->activation == MISH) {
        activate_all(MISH, *layer, source->output, batch);
    } else {
        activate_all(layer->activation, *layer, source->output, batch);
    }
}

static void softmax_backward(const Layer *layer, float *into, Batch batch) {
    FOR_ROWS(batch) {
        Vector mean = {0};
        FOR_UNITS(layer, batch) mean += AT(layer->gradient + at) * AT(layer->output + at);
        FOR_UNITS(layer, batch) AT(into + at) = AT(layer->output + at) * (AT(layer->gradient + at) - mean);
    }
}

static void elementwise_backward(Layer layer, float *into, Batch batch) {
    for (int64_t unit = 0; unit < layer.units; unit++) {
        ALONG_UNIT(batch) AT(into + at) = AT(layer.gradient + at) * AT(layer.kept + at);
    }
}

/* The hash of engines/dropout.py, so that all fast engines drop the same units. */
INLINE Bits mix(Bits bits) {
    bits = (bits ^ (bits >> 16)) * 0x7FEB352Du;
    bits = (bits ^ (bits >> 15)) * 0x846CA68Bu;
    return bits ^ (bits >> 16);
}

static void dropout_forward(Layer layer, const float *in, Batch batch) {
    const Bits key = mix(mix(layer.seed + (Bits){0}) + layer.draws);
    const uint32_t spread = 0x9E3779B1u;
    const float rate = batch.training ? (float)layer.parameter : 0;
    const float scale = batch.training ? 1 / (float)(1 - layer.parameter) : 1;
    FOR_ROWS(batch) {
        Bits position;
        for (int lane = 0; lane < LANES; lane++) position[lane] = (uint32_t)((row + lane) * layer.units) * spread;
        FOR_UNITS(&layer, batch) {
            Vector uniform = (__builtin_convertvector((Mask)(mix(position ^ key) >> 9), Vector) + 0.5f) * 0x1p-23f;
            Vector slope = where(uniform >= rate, all(scale), all(0));
            AT(layer.kept + at) = slope;
            AT(layer.output + at) = AT(in + at) * slope;
            position += spread;
        }
    }
}

static void given_dropout_forward(Layer layer, const float *in, Batch batch) {
    FOR_ROWS(batch) {
        int64_t rows[LANES];
        for (int lane = 0; lane < LANES; lane++) rows[lane] = row + lane < batch.rows ? row + lane : batch.rows - 1;
        FOR_UNITS(&layer, batch) {
            Vector slope = AT(layer.kept + at) = column_of(layer.masks + unit, layer.units, rows);
            AT(layer.output + at) = AT(in + at) * slope;
        }
    }
}

/* One slope may serve all units. */
static void prelu_forward(Layer layer, const float *in, Batch batch) {
    for (int64_t unit = 0; unit < layer.units; unit++) {
        const float slope = layer.weight->value[unit * layer.unit_stride];
        ALONG_UNIT(batch) {
            Vector x = AT(layer.kept + at) = AT(in + at);
            AT(layer.output + at) = where(x > 0, x, x * slope);
        }
    }
}

static void prelu_backward(Layer layer, float *into, Batch batch) {
    float *of_slopes = layer.weight->gradient;
    if (of_slopes) clear(of_slopes, layer.weight->size);
    for (int64_t unit = 0; unit < layer.units; unit++) {
        const float slope = layer.weight->value[unit * layer.unit_stride], at_zero = batch.library == PYTORCH ? slope : 0;
        Vector sum = {0};
        ALONG_UNIT(batch) {
            Vector x = AT(layer.kept + at), gradient = AT(layer.gradient + at);
            sum += gradient * at_most(x, 0);
            if (into) AT(into + at) = gradient * where(x > 0, all(1), where(x < 0, all(slope), all(at_zero)));
        }
        if (of_slopes) of_slopes[unit * layer.unit_stride] += total(sum);
    }
}

/* Python has checked the codes. Even so, none reaches outside the table. */
INLINE int64_t place_of_code(const Layer *layer, float code) {
    return code >= 1 && code < (float)layer->codes ? (int64_t)code * layer->input_stride : 0;
}

static void embedding_forward(Layer layer, const Layer *source, Batch batch) {
    const int64_t width = layer.units / source->units;
    for (int64_t column = 0; column < source->units; column++) {
        FOR_ROWS(batch) {
            int64_t places[LANES];
            const float *codes = source->output + column * batch.pitch + row;
            for (int lane = 0; lane < LANES; lane++) places[lane] = place_of_code(&layer, codes[lane]);
            for (int64_t part = 0; part < width; part++) {
                float *out = layer.output + (column * width + part) * batch.pitch + row;
                AT(out) = column_of(layer.weight->value + part * layer.unit_stride, 1, places);
            }
        }
    }
}

static void embedding_backward(Layer layer, const Layer *source, Batch batch) {
    const Variable table = *layer.weight;
    const int64_t width = layer.units / source->units;
    clear(table.gradient, table.size);
    if (table.squares) clear(table.squares, table.size);
    for (int64_t column = 0; column < source->units; column++) {
        for (int64_t row = 0; row < batch.rows; row++) {
            int64_t at = place_of_code(&layer, source->output[column * batch.pitch + row]);
            for (int64_t part = 0; part < width; part++, at += layer.unit_stride) {
                const float gradient = layer.gradient[(column * width + part) * batch.pitch + row];
                table.gradient[at] += gradient;
                if (table.squares) table.squares[at] += gradient * gradient;
            }
        }
    }
}
