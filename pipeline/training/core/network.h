/* What Python hands to the core. dense/structures.py mirrors these types, and owns all the memory.
 *
 * A batch is stored unit by unit: a matrix of (units, pitch) floats, with the batch's rows along each line. So every
 * layer, loss and activation works on vectors of rows, whatever its width. The number of lines is padded to whole
 * vectors with zeros. A short batch is filled up with copies of its last row, which have no weight.
 */
#include <stdint.h>

enum LayerKind {
    INPUT, DENSE, ACTIVATION, DROPOUT, BATCH_NORM, LAYER_NORM, PRELU, EMBEDDING, SLICE, CONCATENATE, ADD, MULTIPLY,
    PERIODIC,
};
enum Activation { RELU, ELU, SELU, TANH, SIGMOID, SOFTPLUS, SOFTSIGN, SILU, GELU, MISH, EXPONENTIAL, SOFTMAX };
enum Loss {
    MSE, MAE, MAPE, MSLE, HUBER, LOG_COSH, POISSON, HINGE, SQUARED_HINGE, PINBALL,
    BINARY_LOGITS, BINARY_PROBABILITIES, BINARY_UNCLIPPED, CATEGORICAL_LOGITS, CATEGORICAL_PROBABILITIES,
};
enum OptimizerKind { SGD, RMSPROP, ADAM };
enum Library { TENSORFLOW, JAX, PYTORCH }; /* whose arithmetic to follow, where they differ */

typedef struct {
    float *value;
    float *gradient; /* NULL if it does not train */
    float *momentum, *velocity, *extra; /* the optimiser's slots */
    float *l1; /* a factor for each number, which is zero in the padding; or NULL */
    float *squares; /* of an embedding's gradient, row by row before they are summed, as TensorFlow takes them; or NULL */
    int64_t size;
    float l2;
    int32_t group; /* its optimiser */
} Variable;

typedef struct {
    float *output, *gradient; /* `gradient` is the loss's by `output`; NULL if nothing up to here trains */
    float *kept; /* for the backward pass: each output's slope, a normalised input, or PReLU's input */
    float *scales; /* one over the spread: of each unit for BatchNorm, of each row for LayerNorm */
    const float *masks; /* Dropout: the next rows' factors, row by row; or NULL to draw them */
    Variable *weight, *bias, *mean, *variance; /* Dense: kernel and bias. Norms: gamma, beta and any moving moments */
    Variable *mixes; /* Periodic */
    const int32_t *sources; /* the earlier layers that feed this one */
    int64_t input_stride, unit_stride; /* of a kernel or an embedding, in which one of them is 1 */
    int64_t units;
    int64_t start; /* Slice: its first unit in the source */
    int64_t codes; /* Embedding: how many there are */
    int64_t waves; /* Periodic: of each number */
    int32_t kind, activation, n_sources;
    int32_t frozen; /* BatchNorm: always uses its moving moments */
    int32_t right_at_zero; /* which of its two slopes a kinked activation has at zero */
    int32_t has_gradient; /* in this step, so far */
    uint32_t seed, draws; /* Dropout */
    double parameter; /* the negative slope, the dropout rate, the momentum, or the factor of what is added */
    double epsilon;
} Layer;

typedef struct {
    float *target;
    int64_t column; /* where its targets start in a row of `y` */
    int32_t layer, loss;
    int32_t summed; /* over the batch, rather than averaged */
    float parameter; /* Huber's delta, Poisson's epsilon, the quantile, or the label smoothing */
    float weight;
} Head;

typedef struct {
    int32_t kind;
    int32_t variant; /* Nesterov for SGD, centred for RMSprop, AMSGrad for Adam */
    double learning_rate, momentum, rho, epsilon; /* Adam's betas are `momentum` and `rho` */
    double gradient_decay; /* the share of each weight that joins its gradient, as in PyTorch */
    double weight_decay, clipvalue, clipnorm, global_clipnorm;
} Optimizer;

typedef struct {
    Layer *layers;
    Head *heads;
    Variable *variables;
    Optimizer *optimizers;
    const double *schedule; /* for the next steps, each optimiser's learning rate and momentum; or NULL */
    float *row_weights, *is_row; /* one line each */
    float *spare, *transposed; /* as large as any layer's output */
    int64_t batch_size, pitch, iterations;
    int32_t n_layers, n_heads, n_variables, n_optimizers;
    int32_t library;
} Network;

typedef struct {
    const float *x, *y; /* row by row */
    const int32_t *classes; /* in place of `y`, which would be their one-hot rows */
    const float *weights; /* or NULL */
    float *outputs; /* receives the last layer's, row by row; or NULL */
    int64_t y_columns;
    int32_t normalises; /* each batch's weights, to a mean of 1 */
} Table;

typedef struct {
    int64_t rows, vectors, pitch;
    const float *is_row; /* 1 for a row, 0 for padding */
    int training, library;
} Batch;
