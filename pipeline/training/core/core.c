/* Trains a dense network, a batch at a time, and grows trees. Built once for each instruction set; it allocates nothing. */
#if defined(_WIN32)
#define EXPORT __declspec(dllexport)
#else
#define EXPORT __attribute__((visibility("default")))
#endif

#include "network.h"
#include "processor.h"
#include "vector.h"

#include "matrices.h"

#include "layers.h"

#include "losses.h"
#include "merges.h"
#include "norms.h"
#include "optimizers.h"
#include "periodic.h"
#include "trees.h"

static void gather(const Network *network, const Table *table, const int64_t *rows, Batch batch) {
    const Layer input = network->layers[0];
    for (int64_t first = 0; first < batch.vectors * LANES; first += LANES) {
        int64_t row[LANES];
        for (int lane = 0; lane < LANES; lane++) {
            const int is_row = first + lane < batch.rows;
            row[lane] = rows[is_row ? first + lane : batch.rows - 1];
            network->is_row[first + lane] = (float)is_row;
            network->row_weights[first + lane] = (float)is_row * (table->weights ? table->weights[row[lane]] : 1);
        }
        for (int64_t unit = 0; unit < input.units; unit++) {
            AT(input.output + unit * batch.pitch + first) = column_of(table->x + unit, input.units, row);
        }
        for (const Head *head = network->heads; head < network->heads + network->n_heads; head++) {
            for (int64_t unit = 0; unit < network->layers[head->layer].units; unit++) {
                float *target = head->target + unit * batch.pitch + first;
                if (table->y) AT(target) = column_of(table->y + head->column + unit, table->y_columns, row);
                else for (int lane = 0; lane < LANES; lane++) target[lane] = table->classes[row[lane]] == unit;
            }
        }
    }
}

static void normalise_weights(const Network *network, Batch batch) {
    Vector sum = {0};
    FOR_ROWS(batch) sum += AT(network->row_weights + row);
    FOR_ROWS(batch) AT(network->row_weights + row) *= (float)batch.rows / total(sum);
}

static void record_outputs(const Network *network, const Table *table, const int64_t *rows, Batch batch) {
    const Layer last = network->layers[network->n_layers - 1];
    for (int64_t place = 0; place < batch.rows; place++) {
        for (int64_t unit = 0; unit < last.units; unit++) {
            table->outputs[rows[place] * last.units + unit] = last.output[unit * batch.pitch + place];
        }
    }
}

static void drop_out(Layer *layer, const float *in, Batch batch) {
    if (layer->masks && batch.training) {
        given_dropout_forward(*layer, in, batch);
        layer->masks += batch.rows * layer->units;
    } else {
        dropout_forward(*layer, in, batch);
        layer->draws += (uint32_t)batch.training;
    }
}

static void forward(const Network *network, Batch batch) {
    network->layers[0].has_gradient = 0;
    for (Layer *layer = network->layers + 1; layer < network->layers + network->n_layers; layer++) {
        const Layer *source = &network->layers[layer->sources[0]];
        layer->has_gradient = 0;
        switch (layer->kind) {
        case DENSE: dense_forward(layer, source, batch); break;
        case ACTIVATION: activation_forward(layer, source, batch); break;
        case DROPOUT: drop_out(layer, source->output, batch); break;
        case BATCH_NORM: batch_norm_forward(*layer, source->output, batch); break;
        case LAYER_NORM: layer_norm_forward(*layer, source->output, batch); break;
        case PRELU: prelu_forward(*layer, source->output, batch); break;
        case EMBEDDING: embedding_forward(*layer, source, batch); break;
        case PERIODIC: periodic_forward(*layer, source, batch); break;
        default: merge_forward(layer, network->layers, batch);
        }
    }
}

/* A layer that feeds several others has the sum of their gradients. The first is written in place. */
static float *place_for_gradient(const Network *network, const Layer *layer) {
    return layer->has_gradient ? network->spare : layer->gradient;
}

static void take_gradient(const Network *network, Layer *layer, Batch batch) {
    if (layer->has_gradient) {
        FOR_ROWS(batch) FOR_UNITS(layer, batch) AT(layer->gradient + at) += AT(network->spare + at);
    }
    layer->has_gradient = layer->gradient != 0;
}

static void pass_back(const Network *network, const Layer *layer, int number, Batch batch) {
    Layer *source = &network->layers[layer->sources[number]];
    float *into = place_for_gradient(network, source);
    switch (layer->kind) {
    case DENSE: dense_backward(layer, source, into, network->transposed, batch); break;
    case BATCH_NORM: batch_norm_backward(*layer, into, batch); break;
    case LAYER_NORM: layer_norm_backward(*layer, into, batch); break;
    case PRELU: prelu_backward(*layer, into, batch); break;
    case EMBEDDING: embedding_backward(*layer, source, batch); break;
    case PERIODIC: periodic_backward(*layer, source, batch); break;
    case ACTIVATION:
    case DROPOUT:
        if (layer->activation == SOFTMAX) softmax_backward(layer, into, batch);
        else elementwise_backward(*layer, into, batch);
        break;
    default:
        if (into) merge_backward(layer, network->layers, number, into, batch);
    }
    take_gradient(network, source, batch);
}

static void backward(const Network *network, Batch batch) {
    for (const Layer *layer = network->layers + network->n_layers - 1; layer > network->layers; layer--) {
        for (int number = 0; layer->has_gradient && number < layer->n_sources; number++) pass_back(network, layer, number, batch);
    }
}

/* Not inlined, so that no arithmetic moves across the change of floating-point mode. */
__attribute__((noinline)) static float step(Network *network, const Table *table, const int64_t *rows, Batch batch) {
    float loss = 0;
    gather(network, table, rows, batch);
    if (table->normalises) normalise_weights(network, batch);
    forward(network, batch);
    if (table->outputs) record_outputs(network, table, rows, batch);
    for (const Head *head = network->heads; head < network->heads + network->n_heads; head++) {
        Layer *layer = &network->layers[head->layer];
        loss += head_loss(network, head, layer->gradient ? place_for_gradient(network, layer) : network->spare, batch);
        take_gradient(network, layer, batch);
    }
    if (batch.training) backward(network, batch);
    for (const Variable *each = network->variables; each < network->variables + network->n_variables; each++) {
        if (each->l1 || each->l2 != 0) loss += penalty(*each, batch.library == JAX, batch.training);
    }
    if (batch.training) update(network);
    return loss;
}

/* Train on these rows of the table, or only test. Returns the sum of each batch's loss times its number of rows. */
EXPORT double run_batches(Network *network, const Table *table, const int64_t *rows, int64_t count, int training) {
    const uint64_t callers_mode = float_mode();
    double sum = 0;
    set_float_mode(callers_mode | FLUSH_DENORMALS);
    for (int64_t start = 0; start < count; start += network->batch_size) {
        const int64_t size = count - start < network->batch_size ? count - start : network->batch_size;
        const Batch batch = {size, vectors_for(size), network->pitch, network->is_row, training, network->library};
        sum += (double)step(network, table, rows + start, batch) * (double)size;
    }
    set_float_mode(callers_mode);
    return sum;
}

EXPORT int lanes(void) { return LANES; }
EXPORT int supported_lanes(void) { return widest_lanes(); }
