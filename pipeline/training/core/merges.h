/* The layers that cut their source or join several. The backward pass is for one source at a time. */

static void copy_lines(float *to, const float *from, int64_t units, Batch batch) {
    for (int64_t unit = 0; unit < units; unit++) ALONG_UNIT(batch) AT(to + at) = AT(from + at);
}

/* A source of one unit is paired with each of the other's. */
INLINE Vector paired(const Layer *source, int64_t row, int64_t at) { return AT(source->output + (source->units > 1 ? at : row)); }

static void merge_forward(const Layer *layer, const Layer *layers, Batch batch) {
    const Layer first = layers[layer->sources[0]], last = layers[layer->sources[layer->n_sources - 1]];
    float *out = layer->output;
    const float factor = (float)layer->parameter;
    if (layer->kind == SLICE) {
        copy_lines(out, first.output + layer->start * batch.pitch, layer->units, batch);
    } else if (layer->kind == ADD) {
        FOR_ROWS(batch) FOR_UNITS(layer, batch) AT(out + at) = paired(&first, row, at) + factor * paired(&last, row, at);
    } else if (layer->kind == MULTIPLY) {
        FOR_ROWS(batch) FOR_UNITS(layer, batch) AT(out + at) = paired(&first, row, at) * paired(&last, row, at);
    } else {
        for (int number = 0; number < layer->n_sources; number++) {
            const Layer *source = &layers[layer->sources[number]];
            copy_lines(out, source->output, source->units, batch);
            out += source->units * batch.pitch;
        }
    }
}

static void pair_backward(Layer layer, const Layer *layers, int number, float *into, Batch batch) {
    const Layer other = layers[layer.sources[1 - number]];
    const int is_spread = layers[layer.sources[number]].units < layer.units;
    const Vector factor = all(number ? (float)layer.parameter : 1);
    FOR_ROWS(batch) {
        Vector sum = {0};
        FOR_UNITS(&layer, batch) {
            Vector gradient = AT(layer.gradient + at) * (layer.kind == MULTIPLY ? paired(&other, row, at) : factor);
            if (is_spread) sum += gradient;
            else AT(into + at) = gradient;
        }
        if (is_spread) AT(into + row) = sum;
    }
}

static void merge_backward(const Layer *layer, const Layer *layers, int number, float *into, Batch batch) {
    const int64_t units = layers[layer->sources[number]].units;
    if (layer->kind == SLICE) {
        clear(into, units * batch.pitch);
        copy_lines(into + layer->start * batch.pitch, layer->gradient, layer->units, batch);
    } else if (layer->kind == CONCATENATE) {
        int64_t start = 0;
        for (int earlier = 0; earlier < number; earlier++) start += layers[layer->sources[earlier]].units;
        copy_lines(into, layer->gradient + start * batch.pitch, units, batch);
    } else {
        pair_backward(*layer, layers, number, into, batch);
    }
}
