"""The most that one kernel takes, on every device. Lowerings split or decompose whatever is larger."""

ROW_ALIGNMENT = 8  # elements: 16 bytes of halves
PORTABLE_THREADS = 128  # every device allows workgroups of this size

# Up to here a matmul is bound by reading its weights, and one kernel serves all rows with each that it reads.
FEW_ROWS = 4
MAX_HEAD_SIZE = 256  # the smallest attention tile of this size fits the shared memory of every device
MAX_HELD_ELEMENTS = 64  # of a norm's row, in the registers of one thread
MAX_NORM_ROW = PORTABLE_THREADS * MAX_HELD_ELEMENTS
MAX_DEPTHWISE_TAPS_X = 15
MAX_FOURIER_LENGTH = 1024  # two copies of a row fill the least shared memory
MAX_RADIX = 127  # a stage takes this many terms for each point
MAX_SIEVED = 1024
WORD_BITS = 32

# These keep a thread far from lavapipe's limit of 65,535 loop steps.
MAX_KEYS = 32768
MAX_MATMUL_DEPTH = 1 << 17
MAX_MATVEC_DEPTH = 1 << 16
