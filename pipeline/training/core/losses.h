/* Each loss, with its slope by the network's output. Only JAX gives |x| a slope at 0. */

#define EPSILON 1e-7f /* keras.config.epsilon() */

INLINE Vector clipped(Vector probability) { return at_most(at_least(probability, EPSILON), 1 - EPSILON); }
INLINE Vector floored_logarithm(Vector x) { return where(x == 0, all(-100), logarithm(x)); }

/* The losses that are a mean over the units. */
INLINE Point unit_loss(const Head *head, Vector actual, Vector predicted, float sign_of_zero) {
    const float parameter = head->parameter;
    const Vector error = predicted - actual;
    Vector part, side;
    switch (head->loss) {
    case MSE:
        return (Point){error * error, 2 * error};
    case MAE:
        return (Point){absolute(error), -sign(-error, sign_of_zero)};
    case MAPE:
        part = 100 / at_least(absolute(actual), EPSILON);
        return (Point){absolute(error) * part, -sign(-error, sign_of_zero) * part};
    case MSLE:
        part = logarithm(at_least(predicted, EPSILON) + 1) - logarithm(at_least(actual, EPSILON) + 1);
        return (Point){part * part, where(predicted < EPSILON, all(0), 2 * part / (predicted + 1))};
    case HUBER:
        part = at_most(at_least(error, -parameter), parameter);
        return (Point){part * (error - 0.5f * part), part};
    case LOG_COSH:
        return (Point){error + softplus(-2 * error) - 0.693147181f, hyperbolic_tangent(error)};
    case POISSON:
        return (Point){predicted - actual * logarithm(predicted + parameter), 1 - actual / (predicted + parameter)};
    case HINGE:
    case SQUARED_HINGE:
        side = 2 * actual - 1;
        part = at_least(1 - side * predicted, 0);
        if (head->loss == HINGE) return (Point){part, where(part > 0, -side, all(0))};
        return (Point){part * part, -2 * side * part};
    case PINBALL:
        side = where(error > 0, all(1 - parameter), all(-parameter));
        return (Point){side * error, side};
    case BINARY_LOGITS:
        actual = actual * (1 - parameter) + 0.5f * parameter;
        part = actual * softplus(-predicted) + (1 - actual) * softplus(predicted);
        return (Point){part, sigmoid(predicted) - actual};
    case BINARY_UNCLIPPED: /* PyTorch's */
        part = -actual * floored_logarithm(predicted) - (1 - actual) * floored_logarithm(1 - predicted);
        return (Point){part, error / at_least(predicted * (1 - predicted), 1e-12f)};
    default:
        actual = actual * (1 - parameter) + 0.5f * parameter;
        part = clipped(predicted);
        return (Point){
            -actual * logarithm(part) - (1 - actual) * logarithm(1 - part),
            where(part == predicted, (1 - actual) / (1 - part) - actual / part, all(0)),
        };
    }
}

INLINE Vector smoothed(const Head *head, const Layer *layer, int64_t at) {
    return AT(head->target + at) * (1 - head->parameter) + head->parameter / (float)layer->units;
}

/* These two give a vector of rows' losses, and write the slopes times `weight` to `into`. */
static Vector categorical_logits(const Head *head, const Layer *layer, int64_t row, Vector weight, float *into, Batch batch) {
    Vector top, loss = {0}, log_sum = log_sum_exp(layer, row, &top, batch);
    FOR_UNITS(layer, batch) {
        Vector actual = smoothed(head, layer, at), log_probability = AT(layer->output + at) - top - log_sum;
        loss -= actual * log_probability;
        AT(into + at) = weight * (exponential(log_probability) - actual);
    }
    return loss;
}

/* Keras divides by the probabilities' sum first. After a softmax that changes neither the loss nor any gradient. */
static Vector categorical_probabilities(const Head *head, const Layer *layer, int64_t row, Vector weight, float *into, Batch batch) {
    Vector loss = {0};
    FOR_UNITS(layer, batch) {
        Vector actual = smoothed(head, layer, at), probability = clipped(AT(layer->output + at));
        loss -= actual * logarithm(probability);
        AT(into + at) = where(probability == AT(layer->output + at), -weight * actual / probability, all(0));
    }
    return loss;
}

/* The batch's loss at one head. Its gradient goes to `into`. */
static float head_loss(const Network *network, const Head *head, float *into, Batch batch) {
    const Layer *layer = &network->layers[head->layer];
    const float scale = head->summed ? head->weight : head->weight / (float)batch.rows;
    Vector sum = {0};
    FOR_ROWS(batch) {
        Vector weight = AT(network->row_weights + row) * scale;
        if (head->loss == CATEGORICAL_LOGITS) {
            sum += weight * categorical_logits(head, layer, row, weight, into, batch);
        } else if (head->loss == CATEGORICAL_PROBABILITIES) {
            sum += weight * categorical_probabilities(head, layer, row, weight, into, batch);
        } else {
            weight /= (float)layer->units;
            FOR_UNITS(layer, batch) {
                Point point = unit_loss(head, AT(head->target + at), AT(layer->output + at), batch.library == JAX);
                sum += weight * point.value;
                AT(into + at) = weight * point.slope;
            }
        }
    }
    return total(sum);
}
