/* A linear layer with its LoRA in one call, for sampling. packed_copy.py packs the weights.

Weights lie in panels [inputs, columns], which a thread reads front to back while it fetches the next one.
Each output is summed in the order of the inputs, so it depends on neither the other rows nor the threads.
*/

#include "vectors.h"

enum {
    ROWS = 6, /* a tile of ROWS x WIDE vectors of sums stays in the registers */
    WIDE = LANES == 8 ? 2 : 4,
    ROWS_AT_ONCE = 24 * ROWS, /* these two keep a product's operands in a core's cache */
    INPUTS_AT_ONCE = 768,
};

const int lanes = LANES, panel_columns = WIDE * LANES;

typedef struct {
    const float *weight; /* with `is_bf16`, a word holds a column in each half, LANES columns apart */
    const float *bias; /* padded to whole panels */
    const float *down, *up; /* `down` has panels of LANES columns */
    long inputs, outputs, rank, is_bf16; /* `rank` is a multiple of LANES */
} Layer;

typedef struct {
    const float *x, *panel;
    long stride, depth; /* of x's rows, and the inputs to sum over */
    const char *ahead; /* memory to fetch meanwhile, `pace` bytes for each input */
    long pace;
} Tile;

#define UNROLLED _Pragma("GCC unroll 8")

static inline __attribute__((always_inline)) void multiply(Tile t, Vector sums[ROWS][WIDE], int rows, int wide,
                                                           int is_bf16) {
    Vector own[ROWS][WIDE];
    UNROLLED for (int row = 0; row < rows; row++)
        UNROLLED for (int part = 0; part < wide; part++) own[row][part] = sums[row][part];
#pragma GCC unroll 2
    for (long input = 0; input < t.depth; input++) {
        Vector weights[WIDE];
        __builtin_prefetch(t.ahead + input * t.pace, 0, 2);
        UNROLLED for (int part = 0; part < wide; part++) {
            Vector word = load(t.panel + ((input * wide + part) >> is_bf16) * LANES);
            weights[part] = !is_bf16 ? word : (Vector)(part % 2 ? (Bits)word & 0xffff0000 : (Bits)word << 16);
        }
        UNROLLED for (int row = 0; row < rows; row++)
            UNROLLED for (int part = 0; part < wide; part++)
                own[row][part] += t.x[row * t.stride + input] * weights[part];
    }
    UNROLLED for (int row = 0; row < rows; row++)
        UNROLLED for (int part = 0; part < wide; part++) sums[row][part] = own[row][part];
}

/* The compiler keeps the sums in registers only if it knows the tile's shape. */
#define FOR_EACH_HEIGHT(name, wide, is_bf16) \
    static __attribute__((noinline)) void name(Tile t, Vector sums[ROWS][WIDE], long rows) { \
        UNROLLED for (int height = 1; height <= ROWS; height++) \
            if (rows == height) multiply(t, sums, height, wide, is_bf16); \
    }
FOR_EACH_HEIGHT(add_narrow, 1, 0)
FOR_EACH_HEIGHT(add_fp32, WIDE, 0)
FOR_EACH_HEIGHT(add_bf16, WIDE, 1)

static long least(long a, long b) { return a < b ? a : b; }
static long pieces(long size, long piece) { return (size + piece - 1) / piece; }

static void copy_columns(float *to, const float *from, long columns) {
    if (columns < panel_columns) memcpy(to, from, columns * sizeof(float));
    else UNROLLED for (int part = 0; part < WIDE; part++) save(to + part * LANES, load(from + part * LANES));
}

/* Rows [first, last) of one panel of y. */
static void fill_panel(const Layer *l, const float *x, const float *narrow, float *y, long panel, long first,
                       long last) {
    long column = panel * panel_columns, columns = least(panel_columns, l->outputs - column);
    long words = panel_columns >> l->is_bf16, pace = pieces(words * sizeof(float), pieces(last - first, ROWS));
    for (long input = 0; input < l->inputs; input += INPUTS_AT_ONCE) {
        long depth = least(INPUTS_AT_ONCE, l->inputs - input);
        const float *weight = l->weight + (panel * l->inputs + input) * words;
        const char *ahead = (const char *)(weight + depth * words);
        for (long row = first; row < last; row += ROWS, ahead += depth * pace) {
            long rows = least(ROWS, last - row);
            Vector sums[ROWS][WIDE] = {0};
            for (long r = 0; r < rows; r++) {
                float *place = y + (row + r) * l->outputs + column;
                if (input) copy_columns((float *)sums[r], place, columns);
                else if (l->bias) copy_columns((float *)sums[r], l->bias + column, panel_columns);
            }
            Tile tile = {x + row * l->inputs + input, weight, l->inputs, depth, ahead, pace};
            (l->is_bf16 ? add_bf16 : add_fp32)(tile, sums, rows);
            if (l->rank && input + depth == l->inputs)
                add_fp32((Tile){narrow + row * l->rank, l->up + column * l->rank, l->rank, l->rank, ahead, 0},
                         sums, rows);
            for (long r = 0; r < rows; r++)
                copy_columns(y + (row + r) * l->outputs + column, (float *)sums[r], columns);
        }
    }
}

/* x [count, inputs] to y [count, outputs]. */
void linear(const Layer *l, const float *x, float *y, long count, int threads) {
    if (!count) return;
    long panels = pieces(l->outputs, panel_columns), block = pieces(count, pieces(count, ROWS_AT_ONCE));
    block = pieces(block, ROWS) * ROWS;
    float narrow[block * l->rank + 1]; /* x @ down */
#pragma omp parallel num_threads(threads)
    for (long start = 0; start < count; start += block) {
        long rows = least(block, count - start), tiles = pieces(rows, ROWS);
        const float *own = x + start * l->inputs;
        if (l->rank) {
            if (start) {
#pragma omp barrier
            }
#pragma omp for collapse(2)
            for (long column = 0; column < l->rank; column += LANES)
                for (long row = 0; row < rows; row += ROWS) {
                    Vector sums[ROWS][WIDE] = {0};
                    const float *down = l->down + column * l->inputs;
                    add_narrow((Tile){own + row * l->inputs, down, l->inputs, l->inputs, (const char *)down, 0},
                               sums, least(ROWS, rows - row));
                    for (long r = 0; r < least(ROWS, rows - row); r++)
                        save(narrow + (row + r) * l->rank + column, sums[r][0]);
                }
        }
        /* Each thread takes an equal run of tiles, panel after panel. */
        long thread = omp_get_thread_num(), team = omp_get_num_threads();
        long from = panels * tiles * thread / team, to = panels * tiles * (thread + 1) / team;
        for (long panel = from / tiles; from < to; from = ++panel * tiles)
            fill_panel(l, own, narrow, y + start * l->outputs, panel, (from - panel * tiles) * ROWS,
                       least(rows, (to - panel * tiles) * ROWS));
    }
}

/* The same for experts, whose panels follow one another, without bias or LoRA. `ends` are where each one's
   rows end. An expert with no rows is never read. */
void grouped_linear(const Layer *l, const float *x, float *y, const int *ends, long experts, int threads) {
    long panels = pieces(l->outputs, panel_columns), size = panels * l->inputs * (panel_columns >> l->is_bf16);
#pragma omp parallel for collapse(2) schedule(dynamic, 32) num_threads(threads)
    for (long expert = 0; expert < experts; expert++)
        for (long panel = 0; panel < panels; panel++) {
            Layer own = *l;
            own.weight += expert * size;
            long first = expert ? ends[expert - 1] : 0;
            if (first < ends[expert]) fill_panel(&own, x, NULL, y, panel, first, ends[expert]);
        }
}
