"""The memory layout of the parts of QNN's C API that hexport uses, on 64-bit Linux."""

from enum import IntEnum

import numpy as np
from cffi import FFI

ffi = FFI()
ffi.cdef("""
typedef uint32_t u32;
typedef uint64_t Status;
typedef void *Handle;
typedef struct { u32 major, minor, patch; } Version;

typedef struct { float scale; int32_t offset; } Step;
typedef struct {
    int32_t axis; Step *steps; u32 blocks, multiplier_bits, multiplier_storage; void *multipliers;
} Blockwise;
typedef struct {
    u32 defined, kind;
    union {
        Step whole;
        struct { int32_t axis; u32 count; Step *steps; } channels;
        struct { u32 bits; Step step; } narrow;
        struct { u32 bits; int32_t axis; u32 count; void *scales, *offsets; } narrow_channels;
        Blockwise *blockwise;
    };
} Quantization;
typedef struct {
    u32 version, unused, id;
    char *name;
    u32 role, format, type;
    Quantization quantization;
    u32 rank, *shape, memory;
    void *data;
    u32 size;
    uint64_t version_2_fields[3];
} Tensor;
typedef struct {
    u32 is_tensor;
    char *name;
    union { struct { u32 type; uint64_t bits; } scalar; Tensor tensor; };
} Param;
typedef struct {
    u32 version;
    char *name, *package, *type;
    u32 param_count; Param *params;
    u32 input_count; Tensor *inputs;
    u32 output_count; Tensor *outputs;
} Op;

typedef struct { u32 option; void *custom; uint64_t unused[6]; } Config;
typedef struct { u32 type, unit; uint64_t value; char *label; } Event;
typedef struct { u32 id; char *name; Version core, backend; void *slots[44]; } Provider;
typedef struct { u32 id; char *name; Version api; void *slots[4]; } SystemProvider;

typedef struct { u32 version; uint64_t spill_fill; u32 vtcm_mb, level, dlbc; } HtpGraphInfo;
typedef struct {
    u32 version;
    char *name;
    u32 input_count; Tensor *inputs;
    u32 output_count; Tensor *outputs;
    u32 updatable_count; Tensor *updatable;
    u32 htp_size; HtpGraphInfo *htp;
    u32 first_op, last_op;
} GraphInfo;
typedef struct {
    u32 version, unused, backend;
    char *build;
    Version core, backend_version;
    char *soc_version;
    Version blob_version;
    uint64_t blob_size;
    u32 tensor_count; Tensor *tensors;
    u32 graph_count; GraphInfo *graphs;
    void *platform;
    u32 metadata_size; u32 *metadata;
    u32 soc;
} BinaryInfo;

typedef struct {
    u32 kind;
    Status (*create_vote)(u32, u32, u32 *);
    Status (*destroy_vote)(u32);
    Status (*set_vote)(u32, u32 **);
} PowerApi;

Status QnnInterface_getProviders(Provider ***, u32 *);
Status QnnSystemInterface_getProviders(SystemProvider ***, u32 *);
int vsnprintf(char *, size_t, const char *, void *);
int mallopt(int, int);
""")

LOG_CALLBACK = "void(const char *, u32, uint64_t, void *)"

HTP_FUNCTIONS = {
    "create_backend": (1, "Handle, void *, Handle *"),
    "build_id": (4, "char **"),
    "validate_op": (7, "Handle, Op"),
    "create_context": (9, "Handle, Handle, Config **, Handle *"),
    "binary_size": (11, "Handle, uint64_t *"),
    "get_binary": (12, "Handle, void *, uint64_t, uint64_t *"),
    "load_context": (13, "Handle, Handle, Config **, void *, uint64_t, Handle *, Handle"),
    "free_context": (14, "Handle, Handle"),
    "create_graph": (15, "Handle, char *, Config **, Handle *"),
    "add_op": (18, "Handle, Op"),
    "finalize": (19, "Handle, Handle, Handle"),
    "find_graph": (20, "Handle, char *, Handle *"),
    "execute": (21, "Handle, Tensor *, u32, Tensor *, u32, Handle, Handle"),
    "create_tensor": (24, "Handle, Tensor *"),
    "create_log": (25, "void *, u32, Handle *"),
    "create_profile": (28, "Handle, u32, Handle *"),
    "events": (30, "Handle, uint64_t **, u32 *"),
    "sub_events": (31, "uint64_t, uint64_t **, u32 *"),
    "event": (32, "uint64_t, Event *"),
    "free_profile": (34, "Handle"),
    "power_api": (39, "PowerApi **"),
    "create_device": (40, "Handle, Config **, Handle *"),
}
"""Each function's slot in the provider's table, and its arguments."""

SYSTEM_FUNCTIONS = {
    "create": (0, "Handle *"),
    "describe": (1, "Handle, void *, uint64_t, BinaryInfo **, uint64_t *"),
    "free": (3, "Handle"),
}

UNDEFINED = 0x7FFFFFFF


class Role(IntEnum):
    INPUT = 0
    OUTPUT = 1
    INTERNAL = 3
    CONSTANT = 4


class Quantization(IntEnum):
    WHOLE = 0
    CHANNELS = 1
    NARROW = 2
    NARROW_CHANNELS = 3
    BLOCKWISE = 5


PLAIN_TYPES = {
    np.dtype(name): code
    for name, code in {
        "int8": 0x008, "int16": 0x016, "int32": 0x032, "int64": 0x064,
        "uint8": 0x108, "uint16": 0x116, "uint32": 0x132, "uint64": 0x164,
        "float16": 0x216, "float32": 0x232, "bool": 0x508,
    }.items()
}  # fmt: skip
FIXED_POINT = 0x300
"""Added to an integer type's code, it gives the code of the same type with an encoding."""
