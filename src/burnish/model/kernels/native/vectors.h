/* Vectors of floats as wide as the processor's, in GCC's portable notation. */

#include <math.h>
#include <omp.h>
#include <string.h>

#if defined(__AVX512F__)
enum { LANES = 16 };
#elif defined(__AVX2__)
enum { LANES = 8 };
#else
enum { LANES = 4 };
#endif

#define UNROLLED _Pragma("GCC unroll 16")
#define INLINED static inline __attribute__((always_inline))

typedef float Vector __attribute__((vector_size(4 * LANES), may_alias));
typedef float Unaligned __attribute__((vector_size(4 * LANES), may_alias, aligned(4)));
typedef int Integers __attribute__((vector_size(4 * LANES)));
typedef unsigned Bits __attribute__((vector_size(4 * LANES)));

static inline long least(long a, long b) { return a < b ? a : b; }
static inline long pieces(long size, long piece) { return (size + piece - 1) / piece; }

static inline Vector load(const float *place) { return *(const Unaligned *)place; }
static inline void save(float *place, Vector x) { *(Unaligned *)place = x; }
static inline Vector splat(float x) { return x - (Vector){0}; }

static inline Vector where(Integers mask, Vector yes, Vector no) {
    return (Vector)((mask & (Integers)yes) | (~mask & (Integers)no));
}

/* Or `b`, if either is not a number. */
static inline Vector larger(Vector a, Vector b) { return where(a > b, a, b); }

static inline float largest(Vector x) {
    float most = x[0];
    for (int lane = 1; lane < LANES; lane++) most = x[lane] > most ? x[lane] : most;
    return most;
}

static inline float total(Vector x) {
    float sum = 0;
    for (int lane = 0; lane < LANES; lane++) sum += x[lane];
    return sum;
}

static inline void transpose(Vector square[LANES]) {
    Integers lane;
    UNROLLED for (int i = 0; i < LANES; i++) lane[i] = i;
    UNROLLED for (int half = 1; half < LANES; half *= 2) {
        Integers low = lane + (((lane & half) != 0) & (LANES - half));
        UNROLLED for (int i = 0; i < LANES; i++)
            if (!(i & half)) {
                Vector a = square[i], b = square[i + half];
                square[i] = __builtin_shuffle(a, b, low);
                square[i + half] = __builtin_shuffle(a, b, low + half);
            }
    }
}

/* For x up to 88: 2^n times Taylor's series for what is left of x. Below -87 it is 0. */
static inline Vector vector_exp(Vector x) {
    const float rounding = 0x1.8p23f; /* a sum with this has a whole number in its last bits */
    Vector shifted = x * (float)M_LOG2E + rounding, n = shifted - rounding;
    Vector rest = x - n * 0x1.63p-1f - n * (float)(M_LN2 - 0x1.63p-1), series = splat(1.0f / 5040);
    static const float terms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 1.0f / 2, 1, 1};
    for (int i = 0; i < 7; i++) series = series * rest + terms[i];
    return where(x < -87, splat(0), series * (Vector)(((Bits)shifted + 127) << 23));
}

static inline Vector vector_tanh(Vector x) {
    Vector small = vector_exp(-2 * larger(-x, x)), size = (1 - small) / (1 + small);
    return where(x < 0, -size, size);
}
