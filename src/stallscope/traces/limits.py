"""The limits on reading traces. Each is well above what a profiler writes."""

MAX_FILES = 4096
MAX_FOLDER_DEPTH = 3
MAX_PROCESSES = 4096
MAX_THREADS = 100_000

MAX_EVENT_BYTES = 16 * 2**20
MAX_METADATA_BYTES = 64 * 2**20
MAX_CSV_BYTES = 2**30
# The limit on the profiled program's own output above the header of a CSV.
MAX_PREAMBLE_BYTES = 16 * 2**20

# Distinct names in one column of one table.
MAX_NAMES = 1_000_000
MAX_NAME_BYTES = 256 * 2**20

# Traces compress by 10 to 60 times. Any ratio is accepted for a small one.
MAX_COMPRESSION_RATIO = 400
ANY_RATIO_BYTES = 256 * 2**20
MAX_DECOMPRESSED_BYTES = 64 * 2**30

# So that a base, a time and a duration add up within 64 bits.
MAX_TIME_NS = 4 * 10**18
MAX_DURATION_NS = 10**15
