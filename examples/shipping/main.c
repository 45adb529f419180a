/* Runs the GEMM that export.py wrote, with nothing but the CUDA driver, and checks its result. */

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "linear.h"

#define CHECK(call) \
    if ((call) != CUDA_SUCCESS) return fprintf(stderr, "%s failed\n", #call), 2

static uint16_t to_bf16(float x) {
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

/* Small whole numbers, whose sums f32 holds exactly. */
static int element(int64_t position, uint64_t seed) {
    uint64_t mixed = ((uint64_t)position + seed) * UINT64_C(0x9e3779b97f4a7c15);
    return (int)(((mixed ^ mixed >> 29) * UINT64_C(0xbf58476d1ce4e5b9) >> 40) % 5) - 2;
}

static CUresult upload(CUdeviceptr *array, int64_t count, uint64_t seed) {
    uint16_t *host = malloc(count * sizeof *host);
    CUresult result = host ? cuMemAlloc(array, count * sizeof *host) : CUDA_ERROR_OUT_OF_MEMORY;
    for (int64_t i = 0; !result && i < count; i++) host[i] = to_bf16((float)element(i, seed));
    if (!result) result = cuMemcpyHtoD(*array, host, count * sizeof *host);
    free(host);
    return result;
}

int main(int argc, char **argv) {
    if (argc != 4) return fprintf(stderr, "usage: %s ROWS COLUMNS DEPTH\n", argv[0]), 2;
    int64_t m = atoll(argv[1]), n = atoll(argv[2]), k = atoll(argv[3]);

    CUdevice device;
    CUcontext context;
    CHECK(cuInit(0));
    CHECK(cuDeviceGet(&device, 0));
    CHECK(cuDevicePrimaryCtxRetain(&context, device));
    CHECK(cuCtxPushCurrent(context));

    nvdsl_array2 x = {0, {m, k}, {k, 1}}, weights = {0, {k, n}, {1, k}}, out = {0, {m, n}, {n, 1}};
    CHECK(upload(&x.data, m * k, 1));
    CHECK(upload(&weights.data, n * k, UINT64_C(1) << 40));
    CHECK(upload(&out.data, m * n, 3));

    linear_module *module;
    nvdsl_status status = linear_load(&module);
    if (status.code == NVDSL_OK) status = linear_launch(module, NULL, x, weights, out);
    if (status.code != NVDSL_OK) return fprintf(stderr, "%s\n", status.message), 2;

    uint16_t *result = malloc(m * n * sizeof *result);
    CHECK(result ? cuMemcpyDtoH(result, out.data, m * n * sizeof *result) : 1);
    linear_unload(module);

    int64_t checked = 0, wrong = 0, step = m * n / 20000 * 2 + 1;
    for (int64_t at = 0; at < m * n; at += step, checked++) {
        int sum = 0;
        for (int64_t i = 0; i < k; i++)
            sum += element(at / n * k + i, 1) * element(at % n * k + i, UINT64_C(1) << 40);
        wrong += result[at] != to_bf16((float)sum);
    }
    printf("%s: %lld of %lld checked elements are wrong\n", wrong ? "FAIL" : "PASS",
           (long long)wrong, (long long)checked);
    free(result);
    return wrong != 0;
}
