/* All that differs between CUDA and OpenCL. Every kernel is compiled after this. */
#ifndef PRELUDE
#define PRELUDE
#ifdef __OPENCL_VERSION__

#define KERNEL(threads) __kernel __attribute__((reqd_work_group_size(threads, 1, 1))) void
#define DEVICE static inline
#define GLOBAL __global
#define LOCAL __local
#define BEGIN(threads, floats)                                \
  __local float shared[floats] __attribute__((aligned(16))); \
  __local long mailbox[threads];                              \
  const unsigned thread = get_local_id(0), block = get_group_id(0)
#define BARRIER() barrier(CLK_LOCAL_MEM_FENCE)
#define FLOAT_OF_BITS(bits) as_float(bits)
#define BITS_OF_FLOAT(value) as_uint(value)
#define ROUNDED_PRODUCT(a, b) ((a) * (b))
#define make_float4(x, y, z, w) ((float4)(x, y, z, w))
#define EXCHANGE(type, other, value, distance)      \
  *(LOCAL type *)(mailbox + thread) = value;        \
  BARRIER();                                        \
  other = *(LOCAL type *)(mailbox + (thread ^ distance)); \
  BARRIER()

#else

#define KERNEL(threads) extern "C" __global__ __launch_bounds__(threads, 1) void
#define DEVICE static __device__ __forceinline__
#define GLOBAL
#define LOCAL
#define BEGIN(threads, floats)                   \
  extern __shared__ __align__(16) float shared[]; \
  const unsigned thread = threadIdx.x, block = blockIdx.x; \
  __builtin_assume(thread < threads)
#define BARRIER() __syncthreads()
#define FLOAT_OF_BITS(bits) __uint_as_float(bits)
#define BITS_OF_FLOAT(value) __float_as_uint(value)
#define ROUNDED_PRODUCT(a, b) __fmul_rn(a, b) /* It is never fused with a sum. */
#define BITS_OF_FLOAT(value) as_uint(value)
#define EXCHANGE(type, other, value, distance) other = __shfl_xor_sync(~0u, value, distance)

#endif

/* Copies to shared memory, of zeros unless `valid`. They have arrived once AWAIT_COPIES leaves
   their group out of those still pending. */
#if __CUDA_ARCH__ >= 800

DEVICE void copy1(float *to, const float *from, bool valid) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(
                   (unsigned)__cvta_generic_to_shared(to)), "l"(from), "r"(valid ? 4 : 0));
}
DEVICE void copy4(float *to, const float *from, bool valid) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(
                   (unsigned)__cvta_generic_to_shared(to)), "l"(from), "r"(valid ? 16 : 0));
}
#define CLOSE_GROUP() asm volatile("cp.async.commit_group;")
#define AWAIT_COPIES(pending) asm volatile("cp.async.wait_group " #pending ";" ::: "memory")

#else

DEVICE void copy1(LOCAL float *to, const GLOBAL float *from, bool valid) {
  *to = valid ? *from : 0.0f;
}
DEVICE void copy4(LOCAL float *to, const GLOBAL float *from, bool valid) {
  *(LOCAL float4 *)to = valid ? *(const GLOBAL float4 *)from : make_float4(0.0f, 0.0f, 0.0f, 0.0f);
}
#define CLOSE_GROUP()
#define AWAIT_COPIES(pending)

#endif
#endif
