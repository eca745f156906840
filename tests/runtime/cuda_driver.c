/* Stands in for libcuda, compiled against NVIDIA's own declarations.
   A launch writes its shape to its second argument. A graph replays what was captured. */
#include <cuda.h>
#include <stdlib.h>
#include <string.h>

typedef struct { void *to; const void *from; size_t size; } Move;
static Move moves[64];
static int shapes[64][3], count, capturing, depth, clock_ms, most_shared, recorded;
int reached; /* How many of the recorded events the GPU has come to. */
int live; /* Handles that have not been given back. */
int overlapped; /* Launches that were allowed to start early. */
char order[64]; /* A letter for each step on the stream numbered 5. */

#define CURRENT if (depth < 1) return CUDA_ERROR_INVALID_CONTEXT
#define MAKE(out, size) { CURRENT; live++; return (*(void **)(out) = calloc(1, size)) ? 0 : 2; }
#define FREE(handle) { CURRENT; live--; free((void *)(handle)); return 0; }

static CUresult note(char letter, CUstream stream) {
  CURRENT;
  if (stream == (CUstream)5) order[strlen(order)] = letter;
  return 0;
}

static CUresult move(void *to, const void *from, size_t size) {
  CURRENT;
  if (capturing) moves[count++] = (Move){to, from, size};
  else memcpy(to, from, size);
  return 0;
}

CUresult cuInit(unsigned flags) { return flags; }
CUresult cuGetErrorString(CUresult code, const char **text) { *text = "refused"; return 0; }
CUresult cuDriverGetVersion(int *version) { *version = 12040; return 0; }
CUresult cuDeviceGet(CUdevice *device, int number) { *device = 7; return number; }
CUresult cuDeviceGetName(char *name, int size, CUdevice device) { strcpy(name, "Mock"); return 0; }
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice device) {
  switch (device == 7 ? which : 0) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = 8; return 0;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = 6; return 0;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK: *value = 1024; return 0;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE: *value = 32; return 0;
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK: *value = 65536; return 0;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = 72; return 0;
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: *value = 6 << 20; return 0;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: *value = 100 << 10; return 0;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: *value = 99 << 10; return 0;
    default: return CUDA_ERROR_INVALID_VALUE;
  }
}
CUresult cuDevicePrimaryCtxRetain(CUcontext *out, CUdevice device) { *out = (void *)&live; return 0; }
CUresult cuCtxPushCurrent(CUcontext context) { depth++; return context != (void *)&live; }
CUresult cuCtxPopCurrent(CUcontext *context) { depth--; return 0; }

CUresult cuMemAlloc(CUdeviceptr *out, size_t size) {
  if (size >> 40) return CUDA_ERROR_OUT_OF_MEMORY;
  MAKE(out, size)
}
CUresult cuMemFree(CUdeviceptr memory) FREE(memory)
CUresult cuMemAllocHost(void **out, size_t size) MAKE(out, size)
CUresult cuMemFreeHost(void *memory) FREE(memory)
CUresult cuModuleLoadData(CUmodule *out, const void *code) MAKE(out, 1)
CUresult cuModuleUnload(CUmodule module) FREE(module)
CUresult cuStreamCreate(CUstream *out, unsigned flags) MAKE(out, flags == CU_STREAM_NON_BLOCKING)
CUresult cuStreamDestroy(CUstream stream) FREE(stream)
CUresult cuEventCreate(CUevent *out, unsigned flags) MAKE(out, sizeof(int))
CUresult cuEventDestroy(CUevent event) FREE(event)
CUresult cuGraphInstantiateWithFlags(CUgraphExec *out, CUgraph g, unsigned long long f) MAKE(out, 1)
CUresult cuGraphExecDestroy(CUgraphExec graph) FREE(graph)
CUresult cuStreamEndCapture(CUstream stream, CUgraph *out) { capturing = 0; MAKE(out, 1) }
CUresult cuGraphDestroy(CUgraph graph) FREE(graph)

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  capturing = 1, count = 0;
  return mode != CU_STREAM_CAPTURE_MODE_RELAXED;
}
CUresult cuStreamSynchronize(CUstream stream) { CURRENT; return 0; }
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t size, CUstream stream) {
  return move((void *)to, from, size);
}
CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t size, CUstream stream) {
  return move(to, (void *)from, size);
}
CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  return note('m', stream) + move((void *)to, (void *)from, size);
}
CUresult cuEventRecord(CUevent event, CUstream stream) {
  *(int *)event = ++recorded;
  return note('r', stream);
}
CUresult cuEventQuery(CUevent event) {
  CURRENT;
  return *(int *)event > reached ? CUDA_ERROR_NOT_READY : 0;
}
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned f) { return note('w', stream); }
CUresult cuEventSynchronize(CUevent event) {
  reached = *(int *)event;
  return note('s', (CUstream)5);
}
CUresult cuModuleGetFunction(CUfunction *out, CUmodule module, const char *name) {
  *out = (void *)module;
  return strcmp(name, "known") ? CUDA_ERROR_NOT_FOUND : 0;
}
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute which, int value) {
  if (which == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) most_shared = value;
  return 0;
}
CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned y, unsigned z,
                        unsigned threads, unsigned ty, unsigned tz, unsigned shared, CUstream stream,
                        void **arguments, void **extra) {
  if (y * z * ty * tz != 1 || threads > 1024 || shared > most_shared || !stream || extra) return 1;
  int *shape = shapes[count];
  shape[0] = blocks, shape[1] = threads, shape[2] = shared, clock_ms += 5;
  return move(*(void **)arguments[1], shape, sizeof shapes[0]);
}
CUresult cuLaunchKernelEx(const CUlaunchConfig *c, CUfunction function, void **arguments,
                          void **extra) {
  overlapped += c->numAttrs == 1 &&
                c->attrs->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION &&
                c->attrs->value.programmaticStreamSerializationAllowed;
  return cuLaunchKernel(function, c->gridDimX, c->gridDimY, c->gridDimZ, c->blockDimX, c->blockDimY,
                        c->blockDimZ, c->sharedMemBytes, c->hStream, arguments, extra);
}
CUresult cuEventRecordWithFlags(CUevent event, CUstream stream, unsigned flags) {
  *(int *)event = clock_ms;
  return flags != CU_EVENT_RECORD_EXTERNAL;
}
#undef cuEventElapsedTime /* Drivers keep this first version beside the later one. */
CUresult cuEventElapsedTime(float *ms, CUevent start, CUevent end) {
  *ms = *(int *)end - *(int *)start;
  return 0;
}
CUresult cuGraphLaunch(CUgraphExec graph, CUstream stream) {
  CURRENT;
  for (int i = 0; i < count; i++) memcpy(moves[i].to, moves[i].from, moves[i].size);
  return note('g', stream);
}
