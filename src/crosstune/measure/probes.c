/* Fixed kernels for measuring, called like any other. `pointers[3]` is a Probe. */
#include <stdint.h>

typedef float Vector __attribute__((vector_size(VECTOR_BYTES), aligned(4)));

typedef struct {
  int64_t size; /* Each task's share: passes of the loop, or bytes. */
} Probe;

#define CHAINS 12

/* Nothing but multiply-adds: 2 * CHAINS * lanes FLOPs per pass. */
void crosstune_arithmetic(int64_t task, void **pointers) {
  Vector *scratch = pointers[1], x, acc[CHAINS];
  for (unsigned lane = 0; lane < VECTOR_BYTES / 4; lane++) x[lane] = 0.5f / (1 + lane + task);
  _Pragma("GCC unroll 12") for (int i = 0; i < CHAINS; i++) acc[i] = x + (float)i;
  for (int64_t pass = ((Probe *)pointers[3])->size; pass > 0; pass--) {
    _Pragma("GCC unroll 12") for (int i = 0; i < CHAINS; i++) acc[i] = acc[i] * x + x;
  }
  _Pragma("GCC unroll 12") for (int i = 0; i < CHAINS; i++) scratch[i] = acc[i];
}

/* Reads this task's share of `pointers[4]`. */
void crosstune_read(int64_t task, void **pointers) {
  int64_t size = ((Probe *)pointers[3])->size;
  const Vector *data = (const Vector *)((char *)pointers[4] + task * size);
  Vector acc[4] = {0};
  for (int64_t i = 0; i + 4 <= size / VECTOR_BYTES; i += 4) {
    _Pragma("GCC unroll 4") for (int j = 0; j < 4; j++) acc[j] += data[i + j];
  }
  *(Vector *)pointers[1] = acc[0] + acc[1] + acc[2] + acc[3];
}

/* Rewrites this task's share of `pointers[4]`, leaving it as the kernel before would have. */
void crosstune_touch(int64_t task, void **pointers) {
  int64_t size = ((Probe *)pointers[3])->size;
  volatile char *data = (char *)pointers[4] + task * size;
  for (int64_t i = 0; i < size; i += 64) data[i] = data[i];
}
