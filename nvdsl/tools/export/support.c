/* What every launcher shares. A call goes through its host function twice: first to check every
 * limit and add up its scratch memory, and then to queue the work. */

#define NARROW_LIMIT (INT64_C(2147483648) - 16777216)
#define WIDE_LIMIT (INT64_C(1) << 56)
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
    int driver_version;
} loaded;

typedef struct {
    const char *name;
    const void *cubin;
    unsigned shared_bytes;
    int large_cluster, early;
} kernel_facts;

typedef struct {
    const loaded *kernels;
    CUstream stream;
    int queues; /* 0 on the first pass */
    CUdeviceptr scratch;
    int64_t scratch_bytes;
} pass;

/* Offsets count elements from `base`. The whole buffer holds those from `low` to below `high`. */
typedef struct {
    CUdeviceptr base;
    int64_t item_bytes, low, high, offset;
    int rank;
    int64_t shape[RANK], strides[RANK];
} view;

/* Axes go outermost first. With im2col, `box` is the pixels and the channels of one copy. */
typedef struct {
    view array;
    CUtensorMapDataType element;
    CUtensorMapSwizzle swizzle;
    CUtensorMapL2promotion promotion;
    CUtensorMapFloatOOBfill fill;
    cuuint32_t box[5];
    int im2col;
    int64_t lower[3], upper[3], steps[3];
} tensor_map;

static inline nvdsl_status status(nvdsl_code code, const char *message, CUresult driver) {
    nvdsl_status made = {code, driver, message};
    return made;
}

static inline nvdsl_status success(void) { return status(NVDSL_OK, "", CUDA_SUCCESS); }

/* Scalars */

static inline uint64_t low_bits(int64_t x, int bits) {
    return (uint64_t)x & (UINT64_MAX >> (64 - bits));
}

static inline int fits_32_bits(int64_t x) { return x == (int32_t)x; }

static inline int64_t quotient(int64_t a, int64_t b) {
    return b == -1 ? (int64_t)(0 - (uint64_t)a) : a / b;
}

static inline int64_t floor_quotient(int64_t a, int64_t b) {
    return quotient(a, b) - (b != -1 && a % b != 0 && (a < 0) != (b < 0));
}

static inline int64_t ceiling_quotient(int64_t a, int64_t b) {
    return quotient(a, b) + (b != -1 && a % b != 0 && (a < 0) == (b < 0));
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

/* Whether no extent is negative, and neither the size nor the span is above `limit`. */
static inline int is_within(const view *v, int64_t limit) {
    double size = 1, span = 1;
    for (int axis = 0; axis < v->rank; axis++) {
        double extent = (double)v->shape[axis], stride = (double)v->strides[axis];
        if (extent < 0 || extent > (double)limit) return 0;
        size *= extent;
        span += (extent - 1) * (stride < 0 ? -stride : stride);
    }
    return size == 0 || (size <= (double)limit && span <= (double)limit);
}

/* The view as a buffer of its own. */
static inline view bounded(view v) {
    v.low = v.offset;
    v.high = v.offset + !is_empty(&v);
    for (int axis = 0; axis < v.rank && !is_empty(&v); axis++)
        *(v.strides[axis] < 0 ? &v.low : &v.high) += (v.shape[axis] - 1) * v.strides[axis];
    return v;
}

static inline int stays_inside(const view *v) {
    view own = bounded(*v);
    return is_empty(v) || (v->low <= own.low && own.high <= v->high);
}

static inline int spans_meet(const view *first, const view *second) {
    view a = bounded(*first), b = bounded(*second);
    return !is_empty(&a) && !is_empty(&b) &&
           a.base + a.low * a.item_bytes < b.base + b.high * b.item_bytes &&
           b.base + b.low * b.item_bytes < a.base + a.high * a.item_bytes;
}

static inline CUdeviceptr address(const view *v) { return v->base + v->offset * v->item_bytes; }

/* Whether, counted modulo `pitch` bytes, the two lie in ranges that do not meet. */
static inline int interleave(const view *a, const view *b, int64_t pitch) {
    view parts[2] = {*a, *b};
    int64_t start[2], bytes[2], gap;
    for (int i = 0; i < 2; i++) {
        view *v = &parts[i];
        for (int axis = 0; axis < v->rank; axis++)
            if (v->strides[axis] * v->item_bytes % pitch == 0) v->strides[axis] = 0;
        *v = bounded(*v);
        start[i] = (int64_t)v->base + v->low * v->item_bytes;
        bytes[i] = (v->high - v->low) * v->item_bytes;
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

/* Whether each index that both have means the same bytes in both. */
static inline int coincide(const view *a, const view *b) {
    int same = address(a) == address(b) && a->item_bytes == b->item_bytes && a->rank == b->rank;
    for (int axis = 0; same && axis < a->rank; axis++)
        same = a->strides[axis] == b->strides[axis] || a->shape[axis] == 1 || b->shape[axis] == 1;
    return same;
}

/* The stride of an axis with one element may be anything, so it becomes the compiled one. */
static inline int take_stride(view *v, int axis, int64_t stride) {
    int matches = v->strides[axis] == stride || v->shape[axis] == 1 || is_empty(v);
    v->strides[axis] = stride;
    return matches;
}

static inline int take_packed_strides(view *v) {
    int matches = 1;
    uint64_t stride = 1;
    for (int axis = v->rank; axis--; stride *= (uint64_t)v->shape[axis])
        matches &= take_stride(v, axis, (int64_t)stride);
    return matches;
}

static inline int strides_divide(const view *v, int unit_axis, int64_t bytes) {
    for (int axis = 0; axis < v->rank; axis++)
        if (axis != unit_axis && v->shape[axis] != 1 &&
            (v->strides[axis] < 0 || v->strides[axis] * v->item_bytes % bytes))
            return 0;
    return !is_empty(v);
}

static inline int slice_fits(int64_t start, int64_t size, int64_t step, int64_t extent) {
    double last = (double)start + ((double)size - 1) * (double)step;
    return size == 0 || (size > 0 && 0 <= start && start < extent && 0 <= last && last < extent);
}

/* Memory */

static inline view allocate(pass *p, view v) {
    v = bounded(v);
    v.base = p->scratch + p->scratch_bytes - v.low * v.item_bytes;
    p->scratch_bytes += ((v.high - v.low) * v.item_bytes / SCRATCH_ALIGNMENT + 1) * SCRATCH_ALIGNMENT;
    return v;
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
        CUdeviceptr to = address(target), from = address(other);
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

static inline int tma_takes_extents(const view *v) {
    for (int axis = 0; axis < v->rank; axis++)
        if (v->shape[axis] < 1 || v->shape[axis] > INT64_C(1) << 31) return 0;
    return 1;
}

static inline int tma_takes_strides(const view *v) {
    for (int axis = 0; axis < v->rank - 1; axis++)
        if (v->shape[axis] > 1 && v->strides[axis] * v->item_bytes >= INT64_C(1) << 40) return 0;
    return strides_divide(v, v->rank - 1, 16) &&
           (v->strides[v->rank - 1] == 1 || v->shape[v->rank - 1] == 1);
}

static inline int im2col_takes(const tensor_map *map, const int64_t *reach) {
    int axes = map->array.rank - 2;
    int64_t half = INT64_C(1) << (16 / (axes > 0 ? axes : 1) - 1);
    for (int axis = 0; axis < map->array.rank; axis++)
        if (map->array.shape[axis] > INT64_C(1) << 31) return 0;
    for (int i = 0; i < axes && i < 3 && i + 1 < RANK; i++)
        if (map->steps[i] < 1 || map->steps[i] > 8 || reach[i] < 0 || reach[i] >= 2 * half ||
            map->lower[i] < -half || map->lower[i] >= half || map->upper[i] < -half ||
            map->upper[i] >= half || map->array.shape[i + 1] + map->upper[i] <= map->lower[i])
            return 0;
    return 1;
}

static inline CUresult encode(const pass *p, const tensor_map *map, CUtensorMap *encoded) {
    const view *v = &map->array;
    int last = v->rank - 1, lower[3] = {0}, upper[3] = {0};
    /* The driver checks the stride of an axis with one element too. */
    cuuint64_t unused = (v->shape[last] * v->item_bytes + 15) / 16 * 16;
    cuuint64_t shape[5] = {0}, strides[5] = {unused};
    cuuint32_t box[5] = {0}, steps[5] = {1, 1, 1, 1, 1};
    void *start = (void *)(uintptr_t)address(v);
    view own = bounded(*v);
    CUresult result;
    for (int i = 0; i <= last; i++) {
        int axis = last - i;
        shape[i] = v->shape[axis];
        box[i] = map->box[axis];
        if (i) strides[i - 1] = shape[i] == 1 ? unused : (cuuint64_t)(v->strides[axis] * v->item_bytes);
        if (map->im2col && i && axis) {
            lower[i - 1] = (int)map->lower[axis - 1];
            upper[i - 1] = (int)map->upper[axis - 1];
            steps[i] = (cuuint32_t)map->steps[axis - 1];
        }
    }
    if (map->im2col)
        result = cuTensorMapEncodeIm2col(encoded, map->element, v->rank, start, shape, strides,
                                         lower, upper, map->box[1], map->box[0], steps,
                                         CU_TENSOR_MAP_INTERLEAVE_NONE, map->swizzle,
                                         map->promotion, map->fill);
    else
        result = cuTensorMapEncodeTiled(encoded, map->element, v->rank, start, shape, strides, box,
                                        steps, CU_TENSOR_MAP_INTERLEAVE_NONE, map->swizzle,
                                        map->promotion, map->fill);
    /* Drivers up to CUDA 13.1 set a bit that is right only for arrays of 128 KiB or more. */
    if (p->kernels->driver_version <= 13010 && (own.high - own.low) * v->item_bytes < 128 << 10)
        encoded->opaque[1] &= ~(UINT64_C(1) << 21);
    return result;
}

/* Kernels */

static inline CUresult start(const pass *p, const kernel_facts *facts, int number,
                             const int64_t *extents, void **parameters) {
    CUlaunchAttribute early = {.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION};
    CUlaunchConfig config = {(unsigned)extents[0], (unsigned)extents[1], (unsigned)extents[2],
                             (unsigned)extents[3], (unsigned)extents[4], (unsigned)extents[5],
                             facts[number].shared_bytes, p->stream, &early, facts[number].early};
    early.value.programmaticStreamSerializationAllowed = 1;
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
        if (facts[i].large_cluster)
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
