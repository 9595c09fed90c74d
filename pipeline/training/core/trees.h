/* Grows one tree of a boosting, best leaf first, from histograms. boosting/grower.py mirrors these types.
 *
 * A histogram has a cell for each bin of each column. That of a column's commonest bin stays empty, since it is what
 * the others leave of the node. So a one-hot column costs only the rows that have its category.
 */
typedef struct {
    double gradient, hessian;
} Sums;

typedef struct {
    Sums total, on_the_left;
    double gain, value;
    int32_t feature, bin; /* a row goes left if it is in this bin or a lower one */
    int32_t left; /* the right child follows it. 0 for a leaf */
    int32_t first, count; /* its rows, in `order` */
    int32_t histogram;
} Node;

typedef struct {
    const uint8_t *bins; /* column by column: the rows that it learns from, then the held ones */
    const uint8_t *commonest; /* of each column's bins */
    const int32_t *edges; /* where each column's bins start in a histogram, and where the last end */
    const int32_t *cells; /* those that each row falls into, row after row */
    const int64_t *starts; /* of each row's cells, and where the last end */
    int32_t *order, *spare; /* a place for each row that it learns from */
    Sums *histograms; /* one for each leaf */
    Node *nodes;
    int64_t rows, held, columns, leaves;
    double learning_rate, l2, least_hessian, column_share;
    uint64_t random;
} Grower;

INLINE Sums plus(Sums one, Sums other) { return (Sums){one.gradient + other.gradient, one.hessian + other.hessian}; }
INLINE Sums minus(Sums one, Sums other) { return (Sums){one.gradient - other.gradient, one.hessian - other.hessian}; }

INLINE double uniform(Grower *grower) {
    grower->random = grower->random * 6364136223846793005u + 1442695040888963407u;
    return (double)(grower->random >> 40) * 0x1p-24;
}

INLINE Sums *histogram_of(const Grower *grower, const Node *node) {
    return grower->histograms + (int64_t)node->histogram * grower->edges[grower->columns];
}

static void fill_histogram(const Grower *grower, const Node *node, const Sums *slopes) {
    Sums *histogram = histogram_of(grower, node);
    for (int32_t cell = 0; cell < grower->edges[grower->columns]; cell++) histogram[cell] = (Sums){0, 0};
    for (const int32_t *row = grower->order + node->first; row < grower->order + node->first + node->count; row++) {
        const Sums own = slopes[*row];
        const int32_t *end = grower->cells + grower->starts[*row + 1];
        for (const int32_t *cell = grower->cells + grower->starts[*row]; cell < end; cell++) {
            histogram[*cell] = plus(histogram[*cell], own);
        }
    }
}

/* `node->gain` is the best so far, with the node's own term still in it. */
INLINE void try_split(const Grower *grower, Node *node, int32_t feature, int32_t bin, Sums left) {
    const Sums right = minus(node->total, left);
    const double on_left = left.hessian + grower->l2, on_right = right.hessian + grower->l2;
    const double gain = left.gradient * left.gradient * on_right + right.gradient * right.gradient * on_left;
    if (gain <= node->gain * on_left * on_right) return;
    if (left.hessian < grower->least_hessian || right.hessian < grower->least_hessian) return;
    node->gain = gain / (on_left * on_right);
    node->feature = feature;
    node->bin = bin;
    node->on_the_left = left;
}

/* Among a random share of the columns, of which it takes exactly so many. */
static void find_split(Grower *grower, Node *node) {
    const double unsplit = node->total.gradient * node->total.gradient / (node->total.hessian + grower->l2);
    int64_t wanted = (int64_t)(grower->column_share * (double)grower->columns + 0.999999);
    Node best = *node;
    best.gain = unsplit;
    for (int32_t feature = 0; feature < grower->columns; feature++) {
        if (uniform(grower) * (double)(grower->columns - feature) >= (double)wanted) continue;
        wanted--;
        const Sums *cells = histogram_of(grower, node) + grower->edges[feature];
        const int32_t commonest = grower->commonest[feature], last = grower->edges[feature + 1] - grower->edges[feature] - 1;
        Sums left = {0, 0};
        for (int32_t bin = 0; bin < commonest; bin++) try_split(grower, &best, feature, bin, left = plus(left, cells[bin]));
        left = node->total;
        for (int32_t bin = last; bin > commonest; bin--) try_split(grower, &best, feature, bin - 1, left = minus(left, cells[bin]));
    }
    best.gain -= unsplit;
    *node = best;
}

/* Returns how many of its rows go left. Both sides keep their order. */
static int32_t partition(const Grower *grower, const Node *node) {
    const uint8_t *bins = grower->bins + node->feature * (grower->rows + grower->held);
    int32_t *rows = grower->order + node->first, on_left = 0, on_right = 0;
    for (int32_t place = 0; place < node->count; place++) {
        const int32_t row = rows[place], goes_left = bins[row] <= node->bin;
        rows[on_left] = grower->spare[on_right] = row;
        on_left += goes_left;
        on_right += !goes_left;
    }
    for (int32_t place = 0; place < on_right; place++) rows[on_left + place] = grower->spare[place];
    return on_left;
}

/* The larger child's histogram is its parent's, less that of the smaller. */
static void split(Grower *grower, Node *node, int32_t leaves, const Sums *slopes) {
    const int32_t on_left = partition(grower, node);
    node->left = 2 * leaves - 1;
    Node *left = grower->nodes + node->left, *right = left + 1;
    *left = (Node){.total = node->on_the_left, .first = node->first, .count = on_left};
    *right = (Node){.total = minus(node->total, node->on_the_left), .first = node->first + on_left, .count = node->count - on_left};
    if (leaves + 1 == grower->leaves) return;
    Node *smaller = left->count < right->count ? left : right, *larger = smaller == left ? right : left;
    smaller->histogram = leaves;
    larger->histogram = node->histogram;
    fill_histogram(grower, smaller, slopes);
    Sums *part = histogram_of(grower, smaller), *rest = histogram_of(grower, larger);
    for (int32_t cell = 0; cell < grower->edges[grower->columns]; cell++) rest[cell] = minus(rest[cell], part[cell]);
    find_split(grower, left);
    find_split(grower, right);
}

static void add_values(const Grower *grower, int32_t count, double *scores) {
    for (Node *node = grower->nodes; node < grower->nodes + count; node++) {
        node->value = -grower->learning_rate * node->total.gradient / (node->total.hessian + grower->l2);
        for (int32_t place = 0; !node->left && place < node->count; place++) scores[grower->order[node->first + place]] += node->value;
    }
    for (int64_t row = grower->rows; row < grower->rows + grower->held; row++) {
        const Node *node = grower->nodes;
        while (node->left) node = grower->nodes + node->left + (grower->bins[node->feature * (grower->rows + grower->held) + row] > node->bin);
        scores[row] += node->value;
    }
}

/* `slopes` are those of the loss at each row that it learns from. Adds the tree to all rows' scores, and counts its nodes. */
EXPORT int32_t grow_tree(Grower *grower, const Sums *slopes, double *scores) {
    Node *root = grower->nodes;
    int32_t leaves = 1;
    *root = (Node){.count = (int32_t)grower->rows};
    for (int32_t row = 0; row < grower->rows; row++) {
        grower->order[row] = row;
        root->total = plus(root->total, slopes[row]);
    }
    fill_histogram(grower, root, slopes);
    find_split(grower, root);
    for (; leaves < grower->leaves; leaves++) {
        Node *best = 0;
        for (Node *node = root; node < root + 2 * leaves - 1; node++) {
            if (!node->left && node->gain > (best ? best->gain : 1e-12)) best = node;
        }
        if (!best) break;
        split(grower, best, leaves, slopes);
    }
    add_values(grower, 2 * leaves - 1, scores);
    return 2 * leaves - 1;
}
