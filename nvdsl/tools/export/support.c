/* What every launcher shares. A call goes through its host function twice: first to check every
 * limit and add up its scratch memory, and then to queue the work. */

#define SCRATCH_ALIGNMENT 256

#define REQUIRE(holds, code, message) \
    do { \
        if (!(holds)) return status(code, message, CUDA_SUCCESS); \
    } while (0)
#define DRIVER(call, message) \
    do { \
        CUresult result_ = (call); \
        if (result_ != CUDA_SUCCESS) return status(NVDSL_DRIVER_ERROR, message, result_); \
    } while (0)
#define TRY(call) \
    do { \
        nvdsl_status status_ = (call); \
        if (status_.code != NVDSL_OK) return status_; \
    } while (0)

typedef struct {
    CUmodule cubins[KERNELS + 1];
    CUfunction functions[KERNELS + 1];
    int driver_version, multiprocessors;
} loaded;

typedef struct {
    const char *name;
    const void *cubin;
    unsigned shared_bytes;
    unsigned cluster[3];
    int early, cooperative;
} kernel_facts;

typedef struct {
    const loaded *kernels;
    CUstream stream;
    int queues; /* 0 on the first pass */
    CUdeviceptr scratch;
    int64_t scratch_bytes;
} pass;

/* `base` is the address of the first element. */
typedef struct {
    int64_t base, item_bytes;
    int rank;
    int64_t shape[RANK], strides[RANK];
} view;

/* What the driver's encoders take. With im2col, `box` is the channels and pixels of one copy, and
 * `window` has the lower corner, the upper corner and the steps. */
typedef struct {
    CUtensorMapDataType element;
    CUtensorMapInterleave interleave;
    CUtensorMapSwizzle swizzle;
    CUtensorMapL2promotion promotion;
    CUtensorMapFloatOOBfill fill;
    int im2col, is_small, rank;
    int64_t address;
    cuuint64_t shape[5], strides[5];
    cuuint32_t box[5];
    int window[11];
} tensor_map;

static inline nvdsl_status status(nvdsl_code code, const char *message, CUresult driver) {
    nvdsl_status made = {code, driver, message};
    return made;
}

static inline nvdsl_status success(void) { return status(NVDSL_OK, "", CUDA_SUCCESS); }

/* Scalars */

#define pick(condition, a, b) ((condition) ? (a) : (b))
#define lesser(a, b) pick((a) < (b), a, b)
#define greater(a, b) pick((a) > (b), a, b)
#define ratio(a, b) ((a) / (b))

static inline uint64_t low_bits(int64_t x, int bits) {
    return (uint64_t)x & (UINT64_MAX >> (64 - bits));
}

static inline int fits_32_bits(int64_t x) { return x == (int32_t)x; }

/* Sizes that may be absurd saturate, so that a check on them still fails. */
static inline int64_t sum(int64_t a, int64_t b) {
    if (b < 0) return a < -INT64_MAX - b ? -INT64_MAX : a + b;
    return a > INT64_MAX - b ? INT64_MAX : a + b;
}

static inline int64_t negative(int64_t a) { return a == INT64_MIN ? INT64_MAX : -a; }
static inline int64_t magnitude(int64_t a) { return a < 0 ? negative(a) : a; }

static inline int64_t product(int64_t a, int64_t b) {
    if (a && magnitude(b) > INT64_MAX / magnitude(a)) return (a < 0) == (b < 0) ? INT64_MAX : -INT64_MAX;
    return (int64_t)((uint64_t)a * (uint64_t)b);
}

static inline int64_t quotient(int64_t a, int64_t b) {
    return b == -1 ? (int64_t)(0 - (uint64_t)a) : a / b;
}

static inline int64_t floor_quotient(int64_t a, int64_t b) {
    return quotient(a, b) - (b != -1 && a % b != 0 && (a < 0) != (b < 0));
}

static inline int64_t power(int64_t base, int64_t exponent) {
    uint64_t result = 1, square = (uint64_t)base;
    if (exponent < 0) return base == 1 || base == -1 ? (exponent % 2 ? base : 1) : 0;
    for (; exponent; exponent >>= 1, square *= square)
        if (exponent & 1) result *= square;
    return (int64_t)result;
}

static inline int bit_length(uint64_t x) { return x ? 1 + bit_length(x >> 1) : 0; }
static inline int ones(uint64_t x) { return x ? 1 + ones(x & (x - 1)) : 0; }

/* A float's whole part, saturated to `bits`. NaN gives 0. */
static inline uint64_t to_unsigned(double x, int bits) {
    return x >= ldexp(1, bits) ? UINT64_MAX >> (64 - bits) : x > 0 ? (uint64_t)x : 0;
}

static inline uint64_t to_signed(double x, int bits) {
    return x <= -ldexp(1, bits - 1) ? UINT64_MAX << (bits - 1)
           : x < 0                  ? 0 - (uint64_t)-x
                                    : to_unsigned(x, bits - 1);
}

typedef union {
    float f32;
    double f64;
    int32_t i32;
    int64_t i64;
} word;

static inline int64_t f32_to_bits(double x) { return (word){.f32 = (float)x}.i32; }
static inline int64_t f64_to_bits(double x) { return (word){.f64 = x}.i64; }
static inline double bits_to_f32(int64_t x) { return (word){.i32 = (int32_t)x}.f32; }
static inline double bits_to_f64(int64_t x) { return (word){.i64 = x}.f64; }

/* Views */

static inline int is_empty(const view *v) {
    for (int axis = 0; axis < v->rank; axis++)
        if (v->shape[axis] == 0) return 1;
    return 0;
}

/* The address of the lowest element, or with `upper`, that past the highest. */
static inline int64_t end_of(const view *v, int upper) {
    int64_t offset = upper;
    for (int axis = 0; axis < v->rank; axis++)
        if ((v->strides[axis] > 0) == upper) offset += (v->shape[axis] - 1) * v->strides[axis];
    return v->base + offset * v->item_bytes;
}

static inline int spans_meet(const view *a, const view *b) {
    return !is_empty(a) && !is_empty(b) && end_of(a, 0) < end_of(b, 1) && end_of(b, 0) < end_of(a, 1);
}

/* Whether, counted modulo `pitch` bytes, the two lie in ranges that do not meet. */
static inline int interleave(const view *a, const view *b, int64_t pitch) {
    view parts[2] = {*a, *b};
    int64_t start[2], bytes[2], gap;
    for (int i = 0; i < 2; i++) {
        view *v = &parts[i];
        for (int axis = 0; axis < v->rank; axis++)
            if (v->strides[axis] * v->item_bytes % pitch == 0) v->strides[axis] = 0;
        start[i] = end_of(v, 0);
        bytes[i] = end_of(v, 1) - start[i];
    }
    gap = ((start[1] - start[0]) % pitch + pitch) % pitch;
    return bytes[0] <= gap && gap + bytes[1] <= pitch;
}

/* Views such as two column ranges of one matrix share no byte, though their spans meet. */
static inline int may_overlap(const view *a, const view *b) {
    if (!spans_meet(a, b)) return 0;
    for (int axis = 0; axis < a->rank; axis++)
        if (a->strides[axis] && interleave(a, b, llabs(a->strides[axis]) * a->item_bytes)) return 0;
    return 1;
}

/* Memory */

static inline int64_t allocate(pass *p, int64_t bytes) {
    int64_t start = (int64_t)p->scratch + p->scratch_bytes;
    p->scratch_bytes += (bytes / SCRATCH_ALIGNMENT + 1) * SCRATCH_ALIGNMENT;
    return start;
}

static inline CUresult fill_run(CUdeviceptr at, uint64_t bits, int64_t size, size_t n, CUstream s) {
    CUresult result;
    if (size == 1 || bits == 0) return cuMemsetD8Async(at, (unsigned char)bits, n * size, s);
    if (size == 2) return cuMemsetD16Async(at, (unsigned short)bits, n, s);
    if (size == 4) return cuMemsetD32Async(at, (unsigned)bits, n, s);
    result = cuMemsetD2D32Async(at, 8, (unsigned)bits, 1, n, s);
    return result ? result : cuMemsetD2D32Async(at + 4, 8, (unsigned)(bits >> 32), 1, n, s);
}

/* Copy `source` to `target`, or else fill it with `bits`, one contiguous run at a time. */
static inline CUresult store(const pass *p, const view *target, const view *source, uint64_t bits) {
    const view *other = source ? source : target;
    int64_t length = 1, runs = 1, size = target->item_bytes;
    int outer = target->rank;
    CUresult result = CUDA_SUCCESS;
    if (!p->queues || is_empty(target)) return result;
    while (outer && (target->shape[outer - 1] == 1 ||
                     (target->strides[outer - 1] == length && other->strides[outer - 1] == length)))
        length *= target->shape[--outer];
    for (int axis = 0; axis < outer; axis++) runs *= target->shape[axis];
    for (int64_t run = 0; run < runs && !result; run++) {
        CUdeviceptr to = target->base, from = other->base;
        int64_t rest = run;
        for (int axis = outer; axis--; rest /= target->shape[axis]) {
            to += rest % target->shape[axis] * target->strides[axis] * size;
            from += rest % target->shape[axis] * other->strides[axis] * size;
        }
        result = source ? cuMemcpyDtoDAsync(to, from, length * size, p->stream)
                        : fill_run(to, bits, size, length, p->stream);
    }
    return result;
}

/* Tensor maps */

static inline CUresult encode(const pass *p, CUtensorMap *encoded, const tensor_map *map) {
    const cuuint32_t ones[5] = {1, 1, 1, 1, 1};
    void *start = (void *)(uintptr_t)map->address;
    CUresult result;
    if (map->im2col)
        result = cuTensorMapEncodeIm2col(
            encoded, map->element, map->rank, start, map->shape, map->strides, map->window,
            map->window + map->rank - 2, map->box[0], map->box[1],
            (const cuuint32_t *)map->window + 2 * (map->rank - 2), map->interleave, map->swizzle,
            map->promotion, map->fill);
    else
        result = cuTensorMapEncodeTiled(encoded, map->element, map->rank, start, map->shape,
                                        map->strides, map->box, ones, map->interleave, map->swizzle,
                                        map->promotion, map->fill);
    /* Drivers up to CUDA 13.1 set a bit that is right only for arrays of 128 KiB or more. */
    if (p->kernels->driver_version <= 13010 && map->is_small)
        encoded->opaque[1] &= ~(UINT64_C(1) << 21);
    return result;
}

/* Kernels */

static inline CUlaunchConfig configure(const pass *p, const kernel_facts *facts,
                                       const int64_t *extents, CUlaunchAttribute *attributes) {
    return (CUlaunchConfig){(unsigned)extents[0], (unsigned)extents[1], (unsigned)extents[2],
                            (unsigned)extents[3], (unsigned)extents[4], (unsigned)extents[5],
                            facts->shared_bytes, p->stream, attributes, 0};
}

/* The driver would refuse a cooperative launch only after the steps before it. */
static inline nvdsl_status require_resident(const pass *p, const kernel_facts *facts, int number,
                                            const int64_t *extents) {
    const unsigned *cluster = facts[number].cluster;
    CUfunction function = p->kernels->functions[number];
    CUlaunchAttribute shape = {.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
                               .value.clusterDim = {cluster[0], cluster[1], cluster[2]}};
    CUlaunchConfig config = configure(p, &facts[number], extents, &shape);
    int count, each = (int)(cluster[0] * cluster[1] * cluster[2]);
    config.numAttrs = 1;
    DRIVER(each > 1 ? cuOccupancyMaxActiveClusters(&count, function, &config)
                    : cuOccupancyMaxActiveBlocksPerMultiprocessor(
                          &count, function, (int)(extents[3] * extents[4] * extents[5]),
                          config.sharedMemBytes),
           "querying the GPU failed");
    REQUIRE(extents[0] * extents[1] * extents[2] <=
                (int64_t)count * (each > 1 ? each : p->kernels->multiprocessors),
            NVDSL_OVER_LIMIT, "a cooperative kernel has more blocks than the GPU runs at once");
    return success();
}

static inline CUresult start(const pass *p, const kernel_facts *facts, int number,
                             const int64_t *extents, void **parameters) {
    CUlaunchAttribute attributes[2] = {
        {.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
         .value.programmaticStreamSerializationAllowed = 1},
        {.id = CU_LAUNCH_ATTRIBUTE_COOPERATIVE, .value.cooperative = 1}};
    CUlaunchConfig config = configure(p, &facts[number], extents, attributes + !facts[number].early);
    config.numAttrs = (unsigned)(facts[number].early + facts[number].cooperative);
    return cuLaunchKernelEx(&config, p->kernels->functions[number], parameters, NULL);
}

static inline nvdsl_status load_all(loaded *kernels, const kernel_facts *facts) {
    CUdevice device;
    int major, minor;
    DRIVER(cuDriverGetVersion(&kernels->driver_version), "querying the driver failed");
    REQUIRE(kernels->driver_version >= 13000, NVDSL_UNFIT_DEVICE,
            "the kernels need a driver for CUDA 13.0 or later (release 580); upgrade it");
    DRIVER(cuCtxGetDevice(&device), "no context is current; call cuCtxSetCurrent or cudaSetDevice");
    DRIVER(cuDeviceGetAttribute(&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device),
           "querying the GPU failed");
    DRIVER(cuDeviceGetAttribute(&minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device),
           "querying the GPU failed");
    DRIVER(cuDeviceGetAttribute(&kernels->multiprocessors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
                                device),
           "querying the GPU failed");
    REQUIRE(major == 9 && minor == 0, NVDSL_UNFIT_DEVICE,
            "the kernels run only on Hopper (H100, H200, GH200)");
    for (int i = 0; i < KERNELS; i++) {
        CUfunction *function = &kernels->functions[i];
        DRIVER(cuModuleLoadData(&kernels->cubins[i], facts[i].cubin), "loading a cubin failed");
        DRIVER(cuModuleGetFunction(function, kernels->cubins[i], facts[i].name),
               "finding a kernel failed");
        DRIVER(cuFuncSetAttribute(*function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                  (int)facts[i].shared_bytes),
               "reserving shared memory failed");
        if (facts[i].cluster[0] * facts[i].cluster[1] * facts[i].cluster[2] > 8)
            DRIVER(cuFuncSetAttribute(*function,
                                      CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1),
                   "allowing a large cluster failed");
    }
    return success();
}

static inline void unload_all(loaded *kernels) {
    for (int i = 0; i < KERNELS; i++)
        if (kernels->cubins[i]) cuModuleUnload(kernels->cubins[i]);
}

/* Go from the first pass to the second. */
static inline nvdsl_status begin_queueing(pass *p) {
    if (p->scratch_bytes)
        DRIVER(cuMemAllocAsync(&p->scratch, p->scratch_bytes, p->stream),
               "allocating scratch memory failed");
    p->scratch_bytes = 0;
    p->queues = 1;
    return success();
}

static inline nvdsl_status finish(const pass *p, nvdsl_status outcome) {
    if (p->scratch) cuMemFreeAsync(p->scratch, p->stream);
    return outcome;
}

/* A wrapper's choices */

/* A run is its length, its variant, then a first value and a step for each of `width` numbers.
 * Find the one that begins with the `known` numbers, fill in the others, and give its variant. */
static inline int look_up(const int64_t *runs, int count, int64_t *numbers, int known, int width) {
    for (; count--; runs += 2 + 2 * width) {
        const int64_t *first = runs + 2, *step = first + width;
        int64_t turn = 0;
        int i;
        for (i = 0; i < known; i++)
            if (step[i]) turn = quotient((int64_t)((uint64_t)numbers[i] - first[i]), step[i]);
        if (turn < 0 || turn >= runs[0]) continue;
        for (i = 0; i < known && numbers[i] == first[i] + turn * step[i];) i++;
        if (i < known) continue;
        for (; i < width; i++) numbers[i] = first[i] + turn * step[i];
        return (int)runs[1];
    }
    return -1;
}
