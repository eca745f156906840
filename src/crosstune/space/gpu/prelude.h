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
  __local long mailbox[3 * threads];                          \
  const unsigned thread = get_local_id(0), block = get_group_id(0)
#define BARRIER() barrier(CLK_LOCAL_MEM_FENCE)
#define WARP_NUMBER() (thread / 32)
#define UNROLL(count) _Pragma("unroll 1") /* PoCL takes minutes over many barriers. */
#define FLOAT_OF_BITS(bits) as_float(bits)
#define BITS_OF_FLOAT(value) as_uint(value)
#define ROUNDED_PRODUCT(a, b) ((a) * (b))
#define FAST_EXP(x) exp(x)
#define PREFETCH(pointer) (void)*(const volatile GLOBAL char *)(pointer)
#define make_float2(x, y) ((float2)(x, y))
#define make_float4(x, y, z, w) ((float4)(x, y, z, w))
#define make_uint2(x, y) ((uint2)(x, y))
#define make_uint4(x, y, z, w) ((uint4)(x, y, z, w))
#define EXCHANGE(type, other, value, distance)      \
  *(LOCAL type *)(mailbox + thread) = value;        \
  BARRIER();                                        \
  other = *(LOCAL type *)(mailbox + (thread ^ distance)); \
  BARRIER()

DEVICE float from_float16(unsigned bits) { return vload_half(0, (const half *)&bits); }
DEVICE unsigned to_float16(float low, float high) {
  unsigned pair;
  vstore_half2_rte(make_float2(low, high), 0, (half *)&pair);
  return pair;
}
DEVICE unsigned bfloat16_bits(float x) {
  return x != x ? 0x7FFF : (as_uint(x) + 0x7FFF + (as_uint(x) >> 16 & 1)) >> 16;
}
DEVICE unsigned to_bfloat16(float low, float high) {
  return bfloat16_bits(low) | bfloat16_bits(high) << 16;
}
DEVICE unsigned to_tf32(unsigned bits) {
  return isnan(as_float(bits)) ? 0x7FFFE000 : (bits + 0x1000) & 0xFFFFE000;
}

#else

#define KERNEL(threads) extern "C" __global__ __launch_bounds__(threads, 1) void
#define DEVICE static __device__ __forceinline__
#define GLOBAL
#define LOCAL
#define BEGIN(threads, floats)                     \
  extern __shared__ __align__(1024) float shared[]; \
  const unsigned thread = threadIdx.x, block = blockIdx.x; \
  __builtin_assume(thread < threads)
#define BARRIER() __syncthreads()
#define WARP_NUMBER() __shfl_sync(~0u, thread / 32, 0) /* So that it is known to be uniform. */
#define PRAGMA(text) _Pragma(#text)
#define UNROLL(count) PRAGMA(unroll count)
#define FLOAT_OF_BITS(bits) __uint_as_float(bits)
#define BITS_OF_FLOAT(value) __float_as_uint(value)
#define ROUNDED_PRODUCT(a, b) __fmul_rn(a, b) /* It is never fused with a sum. */
#define FAST_EXP(x) __expf(x)
#define PREFETCH(pointer) asm volatile("prefetch.global.L2 [%0];" ::"l"(pointer))
#define EXCHANGE(type, other, value, distance) other = __shfl_xor_sync(~0u, value, distance)

DEVICE float from_float16(unsigned bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"((unsigned short)bits));
  return x;
}
DEVICE unsigned to_float16(float low, float high) {
  unsigned pair;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
#else
  asm("{.reg .f16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b};}"
      : "=r"(pair) : "f"(low), "f"(high));
#endif
  return pair;
}
DEVICE unsigned to_bfloat16(float low, float high) {
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
}
DEVICE unsigned to_tf32(unsigned bits) {
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(FLOAT_OF_BITS(bits)));
  return bits;
}

#endif

DEVICE float from_bfloat16(unsigned bits) { return FLOAT_OF_BITS(bits << 16); }
#define SHARED(type, byte) (*(LOCAL type *)((LOCAL char *)shared + (byte)))

/* From sm_90 on, a kernel starts while the one before it still runs. Until this point it may read
   only weights. After it, the next kernel may start in turn. */
#if __CUDA_ARCH__ >= 900
#define AWAIT_INPUTS() \
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory")
#else
#define AWAIT_INPUTS()
#endif

/* Copies to shared memory, of zeros unless `valid`. They have arrived once AWAIT_COPIES leaves
   their group out of those still pending. COPY moves `size` bytes, of which it reads `valid`. */
#if __CUDA_ARCH__ >= 800

#define ADDRESS(byte) ((unsigned)__cvta_generic_to_shared(shared) + (byte))
DEVICE void copy1(float *to, const float *from, bool valid) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(
                   (unsigned)__cvta_generic_to_shared(to)), "l"(from), "r"(valid ? 4 : 0));
}
DEVICE void copy4(float *to, const float *from, bool valid) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(
                   (unsigned)__cvta_generic_to_shared(to)), "l"(from), "r"(valid ? 16 : 0));
}
#define CACHE_4 "ca"
#define CACHE_8 "ca"
#define CACHE_16 "cg"
#define COPY(size, byte, from, valid)                                               \
  asm volatile("cp.async." CACHE_##size ".shared.global [%0], [%1], " #size ", %2;" \
               ::"r"(ADDRESS(byte)), "l"(from), "r"(valid))
#define CLOSE_GROUP() asm volatile("cp.async.commit_group;")
#define AWAIT_COPIES(pending) asm volatile("cp.async.wait_group " #pending ";" ::: "memory")

#else

DEVICE void copy1(LOCAL float *to, const GLOBAL float *from, bool valid) {
  *to = valid ? *from : 0.0f;
}
DEVICE void copy4(LOCAL float *to, const GLOBAL float *from, bool valid) {
  *(LOCAL float4 *)to = valid ? *(const GLOBAL float4 *)from : make_float4(0.0f, 0.0f, 0.0f, 0.0f);
}
/* A GPU faults where an end is not aligned. This gives NaNs there. */
DEVICE void copy_bytes(int size, LOCAL char *to, const GLOBAL char *from, int valid) {
  const bool aligned = ((long)to | (valid ? (long)from : 0)) % size == 0;
  for (int i = 0; i < size; ++i) to[i] = !aligned ? -1 : i < valid ? from[i] : 0;
}
#define COPY(size, byte, from, valid) \
  copy_bytes(size, &SHARED(char, byte), (const GLOBAL char *)(from), valid)
#define CLOSE_GROUP()
#define AWAIT_COPIES(pending)

#endif

/* Tensor cores. A lane is member t = lane % 4 of the group g = lane / 4.

   LOAD_MATRICES reads four matrices of 8 rows of 16 bytes. Lane 8 * m + r gives the place of row r
   of matrix m, and gets word t of row g of each. LOAD_TRANSPOSED treats them as 8 x 8 halves.

   MMA adds a product of 16 x 8 results, 32 bytes deep. In words along the depth, a lane holds
   a = {[g][t], [g + 8][t], [g][t + 4], [g + 8][t + 4]} and b = {[g][t], [g][t + 4]}, where the first
   index is a row or a column. Its results are {[g][2t], [g][2t + 1], [g + 8][2t], [g + 8][2t + 1]}.

   WARPGROUP_MMA does that for 64 rows by four warps, and for any number of columns. It reads both
   operands from shared memory, and runs on until AWAIT_PRODUCTS. */
#define MMA(precision, sums, a, b) mma_##precision(MAIL sums, a, b)
#define DESCRIPTOR(byte, line_bytes)                                                  \
  (ADDRESS(byte) % (1 << 18) / 16 | 1 << 16 | (unsigned long)(8 * line_bytes / 16) << 32 | \
   (line_bytes == 128 ? 1ul : line_bytes == 64 ? 2ul : 3ul) << 62)

#ifdef __OPENCL_VERSION__

#define ADDRESS(byte) (byte)
#define MAIL (LOCAL unsigned *)mailbox,
#define MAIL_PARAMETER LOCAL unsigned *mail,

DEVICE void load_matrices(LOCAL unsigned *mail, LOCAL char *memory, unsigned *to, unsigned byte,
                          bool transposed) {
  const unsigned thread = get_local_id(0), g = thread % 32 / 4, t = thread % 4;
  mail[thread] = byte;
  BARRIER();
  for (int m = 0; m < 4; ++m) {
    LOCAL unsigned *rows = mail + thread / 32 * 32 + 8 * m;
    const unsigned low = ((LOCAL ushort *)(memory + rows[2 * t]))[g];
    const unsigned high = ((LOCAL ushort *)(memory + rows[2 * t + 1]))[g];
    to[m] = transposed ? low | high << 16 : ((LOCAL unsigned *)(memory + rows[g]))[t];
  }
  BARRIER();
}
#define LOAD_MATRICES(to, byte) load_matrices(MAIL (LOCAL char *)shared, to, byte, false)
#define LOAD_TRANSPOSED(to, byte) load_matrices(MAIL (LOCAL char *)shared, to, byte, true)

enum { f16, bf16, tf32 };
DEVICE float product_of_words(int type, unsigned a, unsigned b) {
  if (type == tf32) return as_float(a & 0xFFFFE000) * as_float(b & 0xFFFFE000);
  if (type == f16) return from_float16(a) * from_float16(b) + from_float16(a >> 16) * from_float16(b >> 16);
  return from_bfloat16(a) * from_bfloat16(b) + from_bfloat16(a >> 16) * from_bfloat16(b >> 16);
}
DEVICE void mma(LOCAL unsigned *mail, int type, float *sums, const unsigned *a, const unsigned *b) {
  const unsigned thread = get_local_id(0), g = thread % 32 / 4, t = thread % 4;
  for (int i = 0; i < 6; ++i) mail[6 * thread + i] = i < 4 ? a[i] : b[i - 4];
  BARRIER();
  LOCAL unsigned *lanes = mail + 6 * (thread / 32 * 32);
  for (int e = 0; e < 4; ++e)
    for (int k = 0; k < 8; ++k) {
      const unsigned left = lanes[6 * (4 * g + k % 4) + e / 2 + k / 4 * 2];
      const unsigned right = lanes[6 * (4 * (2 * t + e % 2) + k % 4) + 4 + k / 4];
      sums[e] += product_of_words(type, left, right);
    }
  BARRIER();
}
#define ONE_MMA(type, shape, sums, a, b) mma(mail, type, sums, a, b)

DEVICE unsigned described_word(LOCAL char *memory, unsigned long descriptor, int line, int word) {
  const unsigned line_bytes = 256 >> (descriptor >> 62), apart = (descriptor >> 32 & 0x3FFF) * 16;
  const unsigned at = (descriptor & 0x3FFF) * 16 + line / 8 * apart + line % 8 * line_bytes + 4 * word;
  return *(LOCAL unsigned *)(memory + (at ^ (at >> 7) % (line_bytes / 16) << 4));
}
DEVICE void warpgroup_mma(LOCAL char *memory, int type, int columns, float *sums, unsigned long a,
                          unsigned long b) {
  const unsigned thread = get_local_id(0), row = thread / 32 % 4 * 16 + thread % 32 / 4;
  for (int e = 0; e < columns / 2; ++e)
    for (int k = 0; k < 8; ++k)
      sums[e] += product_of_words(type, described_word(memory, a, row + e / 2 % 2 * 8, k),
                                  described_word(memory, b, e / 4 * 8 + thread % 4 * 2 + e % 2, k));
}
#define WARPGROUP_MMA(type, columns, sums, a, b, ...) \
  warpgroup_mma((LOCAL char *)shared, type, columns, sums, a, b)
#define SHOW_COPIES()
#define OPEN_PRODUCTS()
#define CLOSE_PRODUCTS()
#define AWAIT_PRODUCTS(pending)
#define PIN(value)

#else

#define MAIL
#define MAIL_PARAMETER
#define LDMATRIX(form, to, byte)                                                    \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" form ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(ADDRESS(byte)))
#define LOAD_MATRICES(to, byte) LDMATRIX("", to, byte)
#define LOAD_TRANSPOSED(to, byte) LDMATRIX(".trans", to, byte)
#define ONE_MMA(type, shape, sums, a, b)                                            \
  asm("mma.sync.aligned." #shape ".row.col.f32." #type "." #type ".f32 "            \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"             \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                  \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
/* `operands` numbers the sums, `a` and `b`. The sums follow it as constraints. */
#define WARPGROUP_MMA(type, columns, sums, a, b, operands, ...)                     \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." #type "." #type " " \
               operands ", 1, 1, 1, 0, 0;" : __VA_ARGS__ : "l"(a), "l"(b))
#define SHOW_COPIES() asm volatile("fence.proxy.async.shared::cta;" ::: "memory")
#define OPEN_PRODUCTS() asm volatile("wgmma.fence.sync.aligned;" ::: "memory")
#define CLOSE_PRODUCTS() asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory")
#define AWAIT_PRODUCTS(pending) asm volatile("wgmma.wait_group.sync.aligned " #pending ";" ::: "memory")
#define PIN(value) asm volatile("" : "+f"(value) :: "memory") /* No use of it moves past this. */

#endif

DEVICE void mma_float16(MAIL_PARAMETER float *sums, const unsigned *a, const unsigned *b) {
  ONE_MMA(f16, m16n8k16, sums, a, b);
}
DEVICE void mma_bfloat16(MAIL_PARAMETER float *sums, const unsigned *a, const unsigned *b) {
  ONE_MMA(bf16, m16n8k16, sums, a, b);
}
/* The instruction would cut the last places off, which is biased. */
DEVICE void mma_tf32(MAIL_PARAMETER float *sums, const unsigned *a, const unsigned *b) {
  const unsigned x[] = {to_tf32(a[0]), to_tf32(a[1]), to_tf32(a[2]), to_tf32(a[3])};
  const unsigned y[] = {to_tf32(b[0]), to_tf32(b[1])};
  ONE_MMA(tf32, m16n8k8, sums, x, y);
}
/* A value is its nearest tf32 plus a rest, so three products give 22 of float32's 24 bits. */
DEVICE unsigned tf32_rest(unsigned bits) {
  return to_tf32(BITS_OF_FLOAT(FLOAT_OF_BITS(bits) - FLOAT_OF_BITS(to_tf32(bits))));
}
DEVICE void mma_float32(MAIL_PARAMETER float *sums, const unsigned *a, const unsigned *b) {
  const unsigned x[] = {to_tf32(a[0]), to_tf32(a[1]), to_tf32(a[2]), to_tf32(a[3])};
  const unsigned y[] = {to_tf32(b[0]), to_tf32(b[1])};
  const unsigned x_rest[] = {tf32_rest(a[0]), tf32_rest(a[1]), tf32_rest(a[2]), tf32_rest(a[3])};
  const unsigned y_rest[] = {tf32_rest(b[0]), tf32_rest(b[1])};
  float part[] = {0, 0, 0, 0}; /* The instruction rounds a sum towards zero. */
  ONE_MMA(tf32, m16n8k8, part, x_rest, y);
  ONE_MMA(tf32, m16n8k8, part, x, y_rest);
  ONE_MMA(tf32, m16n8k8, part, x, y);
  for (int e = 0; e < 4; ++e) sums[e] += part[e];
}
#endif
