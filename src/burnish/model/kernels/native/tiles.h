/* The innermost loop of a matrix product: a few rows times a panel of weights [inputs, COLUMNS].

Each output is summed in the order of the inputs, so it depends on neither the other rows nor the threads.
*/

#include "vectors.h"

enum {
    ROWS = 6, /* a tile of ROWS x WIDE vectors of sums stays in the registers */
    WIDE = LANES == 8 ? 2 : 4,
    COLUMNS = WIDE * LANES,
};

typedef struct {
    const float *x, *panel;
    long stride, depth; /* of x's rows, and the inputs to sum over */
    long step; /* from one input's fp32 weights to the next's, if they are not side by side */
} Factors;

/* y = main + extra + start. Without a `start`, it is zero. It comes last, or a long sum, such as one over a
   vocabulary, would round its small terms away. */
typedef struct {
    Factors main, extra;
    const float *start;
    float *y;
    long start_stride, y_stride;
    const char *ahead; /* memory to fetch meanwhile, `pace` bytes for each input */
    long pace;
} Tile;

#define EACH_SUM \
    UNROLLED for (int row = 0; row < rows; row++) UNROLLED for (int part = 0; part < wide; part++)

/* With `is_bf16`, a word holds a column in each half, LANES columns apart. */
INLINED void add(Vector sums[ROWS][WIDE], Factors f, const char *ahead, long pace, int rows, int wide,
                 int is_bf16) {
    long step = is_bf16 || !f.step ? wide * LANES >> is_bf16 : f.step;
#pragma GCC unroll 4
    for (long input = 0; input < f.depth; input++) {
        Vector weights[WIDE];
        if (ahead) __builtin_prefetch(ahead + input * pace, 0, 2);
        UNROLLED for (int part = 0; part < wide; part++) {
            Vector word = load(f.panel + input * step + (part >> is_bf16) * LANES);
            weights[part] = !is_bf16 ? word : (Vector)(part % 2 ? (Bits)word & 0xffff0000 : (Bits)word << 16);
        }
        EACH_SUM sums[row][part] += f.x[row * f.stride + input] * weights[part];
    }
}

INLINED void multiply(const Tile *t, int rows, int wide, int is_bf16, int fetches) {
    Vector sums[ROWS][WIDE];
    EACH_SUM sums[row][part] = splat(0);
    if (fetches && !t->ahead) __builtin_unreachable();
    add(sums, t->main, fetches ? t->ahead : NULL, t->pace, rows, wide, is_bf16);
    add(sums, t->extra, NULL, 0, rows, wide, 0);
    if (t->start) EACH_SUM sums[row][part] += load(t->start + row * t->start_stride + part * LANES);
    EACH_SUM save(t->y + row * t->y_stride + part * LANES, sums[row][part]);
}

/* The compiler keeps the sums in registers only if it knows the tile's shape. */
typedef void Kernel(const Tile *t, long rows);
#define KERNEL(name, wide, is_bf16, fetches) \
    static __attribute__((noinline)) void name(const Tile *t, long rows) { \
        UNROLLED for (int height = 1; height <= ROWS; height++) \
            if (rows == height) multiply(t, height, wide, is_bf16, fetches); \
    }

/* A matrix's last panel may have fewer `columns`. A copy of `t` would wait for the last tile's stores. */
static inline void fill_tile(Kernel *kernel, const Tile *t, long rows, long columns) {
    if (columns == COLUMNS) return kernel(t, rows);
    float whole[ROWS][COLUMNS] = {0};
    for (long r = 0; r < rows && t->start; r++)
        memcpy(whole[r], t->start + r * t->start_stride, columns * sizeof(float));
    kernel(&(Tile){t->main, t->extra, *whole, *whole, COLUMNS, COLUMNS, t->ahead, t->pace}, rows);
    for (long r = 0; r < rows; r++) memcpy(t->y + r * t->y_stride, whole[r], columns * sizeof(float));
}
