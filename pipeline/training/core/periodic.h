/* The periodic embedding of numbers: each gives WAVES cosines of itself, which are mixed into MIXES outputs.
 *
 * `weight` has the frequencies and `bias` the phases, both in turns, and `mixes` the factors: all wave after wave.
 * Its source never trains, so no gradient is passed back.
 */
#define MIXES 3

/* cos(2 pi x) and its slope, from the series of half that angle. */
INLINE Point wave(Vector turns) {
    const float rounder = 0x1.8p23f, pi = 3.14159265f;
    const Vector half = pi * (turns - ((turns + rounder) - rounder)), square = half * half;
    const float odd[] = {1.0f / 362880, -1.0f / 5040, 1.0f / 120, -1.0f / 6, 1};
    const float even[] = {1.0f / 40320, -1.0f / 720, 1.0f / 24, -0.5f, 1};
    Vector sine = all(-1.0f / 39916800), cosine = all(-1.0f / 3628800);
    UNROLL for (int term = 0; term < 5; term++) sine = sine * square + odd[term];
    UNROLL for (int term = 0; term < 5; term++) cosine = cosine * square + even[term];
    sine *= half;
    return (Point){1 - 2 * sine * sine, -4 * pi * sine * cosine};
}

static void periodic_forward(Layer layer, const Layer *source, Batch batch) {
    clear(layer.output, layer.units * batch.pitch);
    for (int64_t place = 0; place < source->units * layer.waves; place++) {
        const int64_t number = place / layer.waves;
        const float frequency = layer.weight->value[place], phase = layer.bias->value[place];
        const float *in = source->output + number * batch.pitch;
        float *out = layer.output + number * MIXES * batch.pitch, factors[MIXES];
        UNROLL for (int mix = 0; mix < MIXES; mix++) factors[mix] = layer.mixes->value[place * MIXES + mix];
        FOR_ROWS(batch) {
            const Vector value = wave(AT(in + row) * frequency + phase).value;
            UNROLL for (int mix = 0; mix < MIXES; mix++) AT(out + mix * batch.pitch + row) += factors[mix] * value;
        }
    }
}

static void periodic_backward(Layer layer, const Layer *source, Batch batch) {
    for (int64_t place = 0; place < source->units * layer.waves; place++) {
        const int64_t number = place / layer.waves;
        const float frequency = layer.weight->value[place], phase = layer.bias->value[place];
        const float *in = source->output + number * batch.pitch, *factors = layer.mixes->value + place * MIXES;
        const float *gradients = layer.gradient + number * MIXES * batch.pitch;
        Vector by_frequency = {0}, by_phase = {0}, by_factor[MIXES] = {0};
        FOR_ROWS(batch) {
            const Point point = wave(AT(in + row) * frequency + phase);
            Vector by_value = {0};
            UNROLL for (int mix = 0; mix < MIXES; mix++) {
                const Vector gradient = AT(gradients + mix * batch.pitch + row);
                by_factor[mix] += gradient * point.value;
                by_value += gradient * factors[mix];
            }
            by_phase += by_value * point.slope;
            by_frequency += by_value * point.slope * AT(in + row);
        }
        layer.weight->gradient[place] = total(by_frequency);
        layer.bias->gradient[place] = total(by_phase);
        UNROLL for (int mix = 0; mix < MIXES; mix++) layer.mixes->gradient[place * MIXES + mix] = total(by_factor[mix]);
    }
}
