/* The layers that normalise: each unit over the batch, or each row over its units. */

static void batch_norm_forward(Layer layer, const float *in, Batch batch) {
    const float keep = (float)layer.parameter, learn = (float)(1 - layer.parameter);
    const float unbiasing = batch.library == PYTORCH && batch.rows > 1 ? (float)batch.rows / (float)(batch.rows - 1) : 1;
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
            *moving_variance = *moving_variance * keep + variance * unbiasing * learn;
        }
        const float inverse = 1 / __builtin_sqrtf(variance + (float)layer.epsilon);
        const float gamma = layer.weight->value[unit], beta = layer.bias->value[unit];
        layer.scales[unit] = inverse;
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
        const float of_beta = total(sum), of_gamma = total(products);
        const float scale = layer.weight->value[unit] * layer.scales[unit];
        if (layer.bias->gradient) layer.bias->gradient[unit] = of_beta;
        if (layer.weight->gradient) layer.weight->gradient[unit] = of_gamma;
        if (!into) continue;
        ALONG_UNIT(batch) {
            Vector through_moments = (of_beta + of_gamma * AT(layer.kept + at)) * share * AT(batch.is_row + row);
            AT(into + at) = scale * (AT(layer.gradient + at) - through_moments);
        }
    }
}

static void layer_norm_forward(Layer layer, const float *in, Batch batch) {
    const float share = 1 / (float)layer.units;
    FOR_ROWS(batch) {
        Vector mean = {0}, variance = {0};
        FOR_UNITS(&layer, batch) mean += AT(in + at);
        mean *= share;
        FOR_UNITS(&layer, batch) variance += (AT(in + at) - mean) * (AT(in + at) - mean);
        const Vector inverse = AT(layer.scales + row) = 1 / square_root(variance * share + (float)layer.epsilon);
        FOR_UNITS(&layer, batch) {
            Vector normalised = AT(layer.kept + at) = (AT(in + at) - mean) * inverse;
            AT(layer.output + at) = normalised * layer.weight->value[unit] + layer.bias->value[unit];
        }
    }
}

static void layer_norm_backward(Layer layer, float *into, Batch batch) {
    const float share = 1 / (float)layer.units, *gamma = layer.weight->value;
    if (layer.bias->gradient) sum_each_line(layer.bias->gradient, (Matrix){layer.gradient, batch.pitch}, layer.units, batch.vectors);
    FOR_ROWS(batch) {
        Vector mean = {0}, along = {0};
        FOR_UNITS(&layer, batch) {
            mean += AT(layer.gradient + at) * gamma[unit];
            along += AT(layer.gradient + at) * gamma[unit] * AT(layer.kept + at);
        }
        FOR_UNITS(&layer, batch) {
            Vector gradient = AT(layer.gradient + at), normalised = AT(layer.kept + at);
            AT(layer.kept + at) = gradient * normalised; /* which sums to gamma's gradient */
            if (into) AT(into + at) = AT(layer.scales + row) * (gradient * gamma[unit] - (mean + along * normalised) * share);
        }
    }
    if (layer.weight->gradient) sum_each_line(layer.weight->gradient, (Matrix){layer.kept, batch.pitch}, layer.units, batch.vectors);
}
