"""Size limits above which input is rejected before it uses memory or disk space. All are well above real sizes."""

MAX_VOXELS = 2**29
MAX_FRAMES = 50_000
MAX_OBJECT_BYTES = 1_500_000_000
MAX_FILES = 200_000
MAX_UNPACKED_BYTES = 20 * 10**9
MAX_TABLE_BYTES = 20 * 10**6
MAX_UPLOAD_BYTES = 500 * 10**6
