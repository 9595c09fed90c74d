/* From gradients to new weights, in Keras's order: penalties, clipping, weight decay, the optimiser's own rule. */

#define FOR_NUMBERS(variable) for (int64_t at = 0; at < (variable).size; at += LANES)

/* A variable's L1 and L2 penalty, whose slope is added to its gradient in training. */
static float penalty(Variable variable, float sign_of_zero, int training) {
    Vector sum = {0};
    FOR_NUMBERS(variable) {
        Vector value = AT(variable.value + at), l1 = variable.l1 ? AT(variable.l1 + at) : all(0);
        sum += l1 * absolute(value) + variable.l2 * value * value;
        if (training) AT(variable.gradient + at) += l1 * sign(value, sign_of_zero) + 2 * variable.l2 * value;
    }
    return total(sum);
}

INLINE Vector squared_gradient(Variable variable, int64_t at) {
    if (variable.squares) return AT(variable.squares + at);
    return AT(variable.gradient + at) * AT(variable.gradient + at);
}

static void clip_norm(const Variable *variables, int count, float limit) {
    Vector squares = {0};
    for (int i = 0; i < count; i++) {
        FOR_NUMBERS(variables[i]) squares += squared_gradient(variables[i], at);
    }
    const float norm = __builtin_sqrtf(total(squares));
    if (norm <= limit) return;
    for (int i = 0; i < count; i++) {
        FOR_NUMBERS(variables[i]) AT(variables[i].gradient + at) *= limit / norm;
        if (variables[i].squares) FOR_NUMBERS(variables[i]) AT(variables[i].squares + at) *= limit / norm * (limit / norm);
    }
}

/* Keras's momentum is of the steps, and PyTorch's of the gradients. They differ once the rate changes. */
typedef struct {
    float before, after;
} Rate;

INLINE Rate rate_around_momentum(Optimizer optimizer, int library) {
    return library == PYTORCH ? (Rate){1, (float)optimizer.learning_rate} : (Rate){(float)optimizer.learning_rate, 1};
}

static void sgd(Variable variable, Optimizer optimizer, int library) {
    const Rate rate = rate_around_momentum(optimizer, library);
    const float momentum = (float)optimizer.momentum;
    FOR_NUMBERS(variable) {
        Vector step = -rate.before * AT(variable.gradient + at);
        if (momentum != 0) {
            Vector moving = AT(variable.momentum + at) = AT(variable.momentum + at) * momentum + step;
            if (optimizer.variant) step += moving * momentum;
            else step = moving;
        }
        AT(variable.value + at) += rate.after * step;
    }
}

static void rmsprop(Variable variable, Optimizer optimizer, int library) {
    const Rate rate = rate_around_momentum(optimizer, library);
    const float momentum = (float)optimizer.momentum, keep = (float)optimizer.rho, learn = (float)(1 - optimizer.rho);
    const float outside = library == PYTORCH ? (float)optimizer.epsilon : 0, inside = (float)optimizer.epsilon - outside;
    FOR_NUMBERS(variable) {
        Vector gradient = AT(variable.gradient + at);
        Vector variance = AT(variable.velocity + at) = keep * AT(variable.velocity + at) + learn * squared_gradient(variable, at);
        if (optimizer.variant) {
            Vector mean = AT(variable.extra + at) = keep * AT(variable.extra + at) + learn * gradient;
            variance -= mean * mean;
        }
        Vector step = rate.before * gradient / (square_root(variance + inside) + outside);
        if (momentum > 0) step = AT(variable.momentum + at) = momentum * AT(variable.momentum + at) + step;
        AT(variable.value + at) -= rate.after * step;
    }
}

static double power(double base, int64_t exponent) {
    double result = 1;
    for (; exponent; exponent /= 2, base *= base) result *= exponent % 2 ? base : 1;
    return result;
}

/* Keras works out the power in floats, whose rounding this difference magnifies. */
static float bias_correction(double beta, int64_t iterations, int library) {
    return library == PYTORCH ? (float)(1 - power(beta, iterations)) : 1 - (float)power((float)beta, iterations);
}

/* With the corrections for this step's bias inside its rate and its epsilon. */
static Optimizer corrected(Optimizer adam, int64_t iterations, int library) {
    const float root = __builtin_sqrtf(bias_correction(adam.rho, iterations, library));
    adam.learning_rate = (float)adam.learning_rate * root / bias_correction(adam.momentum, iterations, library);
    if (library == PYTORCH) adam.epsilon *= root;
    return adam;
}

static void adam(Variable variable, Optimizer optimizer) {
    const float first = (float)(1 - optimizer.momentum), second = (float)(1 - optimizer.rho);
    const float rate = (float)optimizer.learning_rate, epsilon = (float)optimizer.epsilon;
    FOR_NUMBERS(variable) {
        Vector square = squared_gradient(variable, at);
        Vector momentum = AT(variable.momentum + at) += (AT(variable.gradient + at) - AT(variable.momentum + at)) * first;
        Vector velocity = AT(variable.velocity + at) += (square - AT(variable.velocity + at)) * second;
        if (optimizer.variant) {
            Vector highest = AT(variable.extra + at);
            velocity = AT(variable.extra + at) = where(highest > velocity, highest, velocity);
        }
        AT(variable.value + at) -= momentum * rate / (square_root(velocity) + epsilon);
    }
}

static void clip_and_decay(Variable variable, Optimizer optimizer) {
    const float limit = (float)optimizer.clipvalue, rate = (float)optimizer.learning_rate;
    if (optimizer.global_clipnorm > 0 && variable.squares) { /* that clipping has summed the rows */
        FOR_NUMBERS(variable) AT(variable.squares + at) = AT(variable.gradient + at) * AT(variable.gradient + at);
    }
    if (optimizer.clipnorm > 0) clip_norm(&variable, 1, (float)optimizer.clipnorm);
    if (limit > 0) {
        FOR_NUMBERS(variable) AT(variable.gradient + at) = at_most(at_least(AT(variable.gradient + at), -limit), limit);
    }
    if (optimizer.gradient_decay != 0) {
        FOR_NUMBERS(variable) AT(variable.gradient + at) += AT(variable.value + at) * (float)optimizer.gradient_decay;
    }
    if (optimizer.weight_decay != 0) {
        FOR_NUMBERS(variable) AT(variable.value + at) -= AT(variable.value + at) * (float)optimizer.weight_decay * rate;
    }
}

static void update_group(const Network *network, int group) {
    const Optimizer optimizer = network->optimizers[group];
    const Optimizer for_adam = optimizer.kind == ADAM ? corrected(optimizer, network->iterations, network->library) : optimizer;
    for (const Variable *each = network->variables; each < network->variables + network->n_variables; each++) {
        if (each->group != group) continue;
        clip_and_decay(*each, optimizer);
        if (optimizer.kind == SGD) sgd(*each, optimizer, network->library);
        if (optimizer.kind == RMSPROP) rmsprop(*each, optimizer, network->library);
        if (optimizer.kind == ADAM) adam(*each, for_adam);
    }
}

static void update(Network *network) {
    const float limit = (float)network->optimizers->global_clipnorm;
    network->iterations++;
    if (limit > 0) clip_norm(network->variables, network->n_variables, limit);
    for (int group = 0; group < network->n_optimizers; group++) {
        if (network->schedule) {
            network->optimizers[group].learning_rate = *network->schedule++;
            network->optimizers[group].momentum = *network->schedule++;
        }
        update_group(network, group);
    }
}
