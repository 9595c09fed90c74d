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
    Vector y, slope;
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
    case MISH:
        y = hyperbolic_tangent(softplus(x));
        return (Point){x * y, y + x * (1 - y * y) * sigmoid(x)};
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

static void batch_norm_forward(Layer layer, const float *in, Batch batch) {
    const float keep = (float)layer.parameter, learn = (float)(1 - layer.parameter);
    for (int64_t unit = 0; unit < layer.units; unit++) {
        float *moving_mean = layer.mean->value + unit, *moving_variance = layer.variance->value + unit;
        float mean = *moving_mean, variance = *moving_variance;
        if (batch.training && !layer.frozen) {
            Vector sum = {0}, squares = {0};
            ALONG_UNIT(batch) sum += AT(in + at) * AT(batch.is_row + row);
            mean = total(sum) / (float)batch.rows;
            ALONG_UNIT(batch) squares += (AT(in + at) - mean) * (AT(in + at) - mean) * AT(batch.is_row + row);
            variance = total(squares) / (float)batch.rows;
            *moving_mean = *moving_mean * keep + mean * learn;
            *moving_variance = *moving_variance * keep + variance * learn;
        }
        const float inverse = 1 / __builtin_sqrtf(variance + (float)layer.epsilon);
        const float gamma = layer.weight->value[unit], beta = layer.bias->value[unit];
        layer.scales[unit] = gamma * inverse;
        ALONG_UNIT(batch) {
            Vector normalised = (AT(in + at) - mean) * inverse;
            AT(layer.kept + at) = normalised;
            AT(layer.output + at) = normalised * gamma + beta;
        }
    }
}

static void batch_norm_backward(Layer layer, float *into, Batch batch) {
    const float share = layer.frozen ? 0 : 1 / (float)batch.rows; /* of each row in the moments */
    for (int64_t unit = 0; unit < layer.units; unit++) {
        Vector sum = {0}, products = {0};
        ALONG_UNIT(batch) {
            sum += AT(layer.gradient + at);
            products += AT(layer.gradient + at) * AT(layer.kept + at);
        }
        const float of_beta = total(sum), of_gamma = total(products), scale = layer.scales[unit];
        if (layer.bias->gradient) layer.bias->gradient[unit] = of_beta;
        if (layer.weight->gradient) layer.weight->gradient[unit] = of_gamma;
        if (!into) continue;
        ALONG_UNIT(batch) {
            Vector through_moments = (of_beta + of_gamma * AT(layer.kept + at)) * share * AT(batch.is_row + row);
            AT(into + at) = scale * (AT(layer.gradient + at) - through_moments);
        }
    }
}
