// A HIP runtime with no GPU behind it. Device memory is host memory, and a launch is only written down.
// STAND_IN_ARCH and STAND_IN_UNITS say which card it poses as.
#define __HIP_PLATFORM_AMD__
#include <elf.h>
#include <hip/hip_runtime_api.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { KEPT = 8, BLOCKS_KEPT = 64, MODULES_KEPT = 256 };
struct launch {
    const char *kernel;
    void *stream;
    size_t size;
    unsigned char arguments[1024];
};
struct geometry {
    unsigned threads[3], block[3], shared;
};
// The tests read and write these.
struct launch stand_in_launches[KEPT];
int stand_in_launch_count, stand_in_module_loads, stand_in_capturing, stand_in_parameter_count;
long stand_in_bytes_held;
// With these, the emulator can run a library's launches afterwards.
struct geometry stand_in_geometries[KEPT];
struct { void *start; size_t size; } stand_in_blocks[BLOCKS_KEPT];
struct module { char *file; void *image; } stand_in_modules[MODULES_KEPT];

static int units(void) { return atoi(getenv("STAND_IN_UNITS")); }
static int lds_bytes(void) { return (strcmp(getenv("STAND_IN_ARCH"), "gfx950") ? 64 : 160) << 10; }

hipError_t hipGetDevicePropertiesR0600(hipDeviceProp_t *card, int device) {
    memset(card, 0, sizeof *card);
    strcpy(card->name, "Stand-in");
    snprintf(card->gcnArchName, sizeof card->gcnArchName, "%s", getenv("STAND_IN_ARCH"));
    card->multiProcessorCount = units();
    card->warpSize = strncmp(card->gcnArchName, "gfx9", 4) ? 32 : 64;
    card->sharedMemPerBlock = card->maxSharedMemoryPerMultiProcessor = lds_bytes();
    card->totalGlobalMem = 64ul << 30;
    return hipSuccess;
}

hipError_t hipDeviceGetAttribute(int *value, hipDeviceAttribute_t which, int device) {
    int wants_units = which == hipDeviceAttributeMultiprocessorCount;
    *value = wants_units || which == hipDeviceAttributePhysicalMultiProcessorCount ? units() : 0;
    if (which == hipDeviceAttributeMaxSharedMemoryPerBlock) *value = lds_bytes();
    return hipSuccess;
}

// As in a real capture, allocating is refused. Each block starts with its size.
hipError_t hipMalloc(void **memory, size_t size) {
    if (stand_in_capturing) return hipErrorStreamCaptureUnsupported;
    static int count;
    size_t *block = calloc(size + 256, 1);  // in place of hipMemset, which does nothing
    stand_in_bytes_held += *block = size;
    *memory = (char *)block + 256;
    stand_in_blocks[count % BLOCKS_KEPT].start = *memory;
    stand_in_blocks[count++ % BLOCKS_KEPT].size = size;
    return hipSuccess;
}

hipError_t hipFree(void *memory) {
    if (!memory) return hipSuccess;
    size_t *block = (size_t *)((char *)memory - 256);
    stand_in_bytes_held -= *block;
    free(block);
    return hipSuccess;
}

static hipError_t note_launch(const char *kernel, void *stream, void **extra) {
    struct launch *launch = &stand_in_launches[stand_in_launch_count++ % KEPT];
    *launch = (struct launch){kernel, stream, extra ? *(size_t *)extra[3] : 0};
    if (launch->size > sizeof launch->arguments) abort();
    if (extra) memcpy(launch->arguments, extra[1], launch->size);
    return hipSuccess;
}

hipError_t hipExtModuleLaunchKernel(
    hipFunction_t kernel, unsigned x, unsigned y, unsigned z, unsigned block_x, unsigned block_y, unsigned block_z,
    size_t shared, hipStream_t stream, void **parameters, void **extra, hipEvent_t start, hipEvent_t stop, unsigned flags
) {
    stand_in_geometries[stand_in_launch_count % KEPT] = (struct geometry){{x, y, z}, {block_x, block_y, block_z}, shared};
    return note_launch((const char *)kernel, stream, extra);
}

hipError_t hipLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **arguments, size_t shared, hipStream_t stream) {
    return note_launch("built into the library", stream, NULL);
}

// How our Triton kernels are launched. Only the kernel knows the parameters' sizes, so eight bytes of each are kept.
hipError_t hipModuleLaunchKernel(
    hipFunction_t kernel, unsigned x, unsigned y, unsigned z, unsigned block_x, unsigned block_y, unsigned block_z,
    unsigned shared, hipStream_t stream, void **parameters, void **extra
) {
    size_t words[64] = {x, y, block_x}, size = 8 * (3 + stand_in_parameter_count);
    for (int i = 0; i < stand_in_parameter_count; i++) memcpy(&words[3 + i], parameters[i], 8);
    return note_launch((const char *)kernel, stream, (void *[]){NULL, words, NULL, &size});
}

// The caller may free its image, so that is copied. An ELF file ends with its section headers.
static void load_module(hipModule_t *module, const char *file, const Elf64_Ehdr *image) {
    size_t size = image && !memcmp(image, ELFMAG, SELFMAG) ? image->e_shoff + image->e_shnum * image->e_shentsize : 0;
    struct module *kept = &stand_in_modules[stand_in_module_loads % MODULES_KEPT];
    *kept = (struct module){file ? strdup(file) : NULL, size ? memcpy(malloc(size), image, size) : NULL};
    *module = (hipModule_t)(size_t)++stand_in_module_loads;
}

#define SUCCEEDS(name, work, ...) hipError_t name(__VA_ARGS__) { work; return hipSuccess; }
SUCCEEDS(hipModuleLoad, load_module(module, file, NULL), hipModule_t *module, const char *file)
SUCCEEDS(hipModuleLoadData, load_module(module, NULL, image), hipModule_t *module, const void *image)
SUCCEEDS(hipModuleGetFunction, *kernel = (hipFunction_t)strdup(name), hipFunction_t *kernel, hipModule_t module, const char *name)
SUCCEEDS(hipModuleOccupancyMaxActiveBlocksPerMultiprocessor, *blocks = 1, int *blocks, hipFunction_t kernel, int threads, size_t shared)
SUCCEEDS(hipModuleLoadDataEx, load_module(module, NULL, image),
    hipModule_t *module, const void *image, unsigned count, hipJitOption *names, void **values)
SUCCEEDS(hipFuncGetAttribute, *value = 1024 * (which == HIP_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK),
    int *value, hipFunction_attribute which, hipFunction_t kernel)
SUCCEEDS(hipPointerGetAttribute, *(void **)value = address, void *value, hipPointer_attribute which, hipDeviceptr_t address)
SUCCEEDS(hipDriverGetVersion, *version = HIP_VERSION, int *version)
SUCCEEDS(hipGetDevice, *device = 0, int *device)
SUCCEEDS(hipGetDeviceCount, *count = 1, int *count)
SUCCEEDS(hipRuntimeGetVersion, *version = HIP_VERSION, int *version)
SUCCEEDS(hipHostMalloc, *memory = malloc(size), void **memory, size_t size, unsigned flags)
SUCCEEDS(hipStreamIsCapturing, *status = stand_in_capturing, hipStream_t stream, hipStreamCaptureStatus *status)
const char *hipGetErrorName(hipError_t error) { return "stand-in error"; }
const char *hipGetErrorString(hipError_t error) { return "stand-in error"; }
