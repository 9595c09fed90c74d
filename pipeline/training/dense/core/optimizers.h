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

static void clip_norm(const Variable *variables, int count, float limit) {
    Vector squares = {0};
    for (int i = 0; i < count; i++) {
        FOR_NUMBERS(variables[i]) squares += AT(variables[i].gradient + at) * AT(variables[i].gradient + at);
    }
    const float norm = __builtin_sqrtf(total(squares));
    if (norm <= limit) return;
    for (int i = 0; i < count; i++) {
        FOR_NUMBERS(variables[i]) AT(variables[i].gradient + at) *= limit / norm;
    }
}

static void sgd(Variable variable, Optimizer optimizer) {
    const float rate = (float)optimizer.learning_rate, momentum = (float)optimizer.momentum;
    FOR_NUMBERS(variable) {
        Vector step = -rate * AT(variable.gradient + at);
        if (momentum != 0) {
            Vector moving = AT(variable.momentum + at) = AT(variable.momentum + at) * momentum + step;
            if (optimizer.variant) step += moving * momentum;
            else step = moving;
        }
        AT(variable.value + at) += step;
    }
}

static void rmsprop(Variable variable, Optimizer optimizer) {
    const float rate = (float)optimizer.learning_rate, momentum = (float)optimizer.momentum;
    const float keep = (float)optimizer.rho, learn = (float)(1 - optimizer.rho), epsilon = (float)optimizer.epsilon;
    FOR_NUMBERS(variable) {
        Vector gradient = AT(variable.gradient + at);
        Vector variance = AT(variable.velocity + at) = keep * AT(variable.velocity + at) + learn * gradient * gradient;
        if (optimizer.variant) {
            Vector mean = AT(variable.extra + at) = keep * AT(variable.extra + at) + learn * gradient;
            variance -= mean * mean;
        }
        Vector step = rate * gradient / square_root(variance + epsilon);
        if (momentum > 0) step = AT(variable.momentum + at) = momentum * AT(variable.momentum + at) + step;
        AT(variable.value + at) -= step;
    }
}

static void adam(Variable variable, Optimizer optimizer, float rate) {
    const float first = (float)(1 - optimizer.momentum), second = (float)(1 - optimizer.rho);
    const float epsilon = (float)optimizer.epsilon;
    FOR_NUMBERS(variable) {
        Vector gradient = AT(variable.gradient + at);
        Vector momentum = AT(variable.momentum + at) += (gradient - AT(variable.momentum + at)) * first;
        Vector velocity = AT(variable.velocity + at) += (gradient * gradient - AT(variable.velocity + at)) * second;
        if (optimizer.variant) {
            Vector highest = AT(variable.extra + at);
            velocity = AT(variable.extra + at) = where(highest > velocity, highest, velocity);
        }
        AT(variable.value + at) -= momentum * rate / (square_root(velocity) + epsilon);
    }
}

/* Rounded to a float before and after, as in Keras, since 1 - beta^t magnifies that. */
static float power(double beta, int64_t exponent) {
    double result = 1, square = (float)beta;
    for (; exponent; exponent /= 2, square *= square) result *= exponent % 2 ? square : 1;
    return (float)result;
}

static void update(Network *network) {
    network->optimizer.iterations++;
    const Optimizer optimizer = network->optimizer;
    const float rate = (float)optimizer.learning_rate, limit = (float)optimizer.clipvalue;
    const float first = 1 - power(optimizer.momentum, optimizer.iterations);
    const float second = 1 - power(optimizer.rho, optimizer.iterations);
    if (optimizer.global_clipnorm > 0) clip_norm(network->variables, network->n_variables, (float)optimizer.global_clipnorm);
    for (int i = 0; i < network->n_variables; i++) {
        const Variable variable = network->variables[i];
        if (optimizer.clipnorm > 0) clip_norm(&variable, 1, (float)optimizer.clipnorm);
        if (limit > 0) {
            FOR_NUMBERS(variable) AT(variable.gradient + at) = at_most(at_least(AT(variable.gradient + at), -limit), limit);
        }
        if (optimizer.weight_decay != 0) {
            FOR_NUMBERS(variable) AT(variable.value + at) -= AT(variable.value + at) * (float)optimizer.weight_decay * rate;
        }
        if (optimizer.kind == SGD) sgd(variable, optimizer);
        if (optimizer.kind == RMSPROP) rmsprop(variable, optimizer);
        if (optimizer.kind == ADAM) adam(variable, optimizer, rate * __builtin_sqrtf(second) / first);
    }
}
