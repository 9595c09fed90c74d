"""Sizes past which input is refused at once. docs/reference/flow-files.md gives the reasons."""

MAX_ENCODED_COLUMNS = 20_000
MAX_CATEGORIES = 100  # one-hot columns for one feature; past them, the target's means tell categories apart
MAX_RARER_CATEGORIES = 100_000
MAX_MEANS = 20  # of targets or classes, for one feature
MAX_CODES = 1_000_000  # categories of a column that a network's Input takes as codes
MAX_CLASSES = 1_000
MAX_FITS = 1_000_000
MAX_SPLITS = 100_000
MAX_MODELS = 1_000
MAX_TRIALS = 10_000
MAX_INNER_FOLDS = 100
MAX_MEMBERS = 1_000
MAX_SHUFFLED_COLUMNS = 1_000
MAX_EPOCHS = 1_000_000
MAX_CELL_CHARACTERS = 2**26
MAX_LINE_BYTES = 2**27
MAX_COUNT = 2**31 - 1  # of any other whole-number setting, but the seed
MAX_QUANTILES = 99
