/* A linear layer with its LoRA in one call, for sampling. packed_copy.py packs the weights.

Weights lie in panels [inputs, columns], which a thread reads front to back while it fetches the next one.
*/

#include "tiles.h"

enum {
    ROWS_AT_ONCE = 24 * ROWS, /* these two keep a product's operands in a core's cache */
    INPUTS_AT_ONCE = 768,
};

const int lanes = LANES, panel_columns = COLUMNS;

typedef struct {
    const float *weight, *bias;
    const float *down, *up; /* `down` has panels of LANES columns */
    long inputs, outputs, rank, is_bf16; /* `rank` is a multiple of LANES */
} Layer;

KERNEL(narrow_tile, 1, 0, 0)
KERNEL(fp32_tile, WIDE, 0, 1)
KERNEL(bf16_tile, WIDE, 1, 1)

/* Rows [first, last) of one panel of y. */
static void fill_panel(const Layer *l, const float *x, const float *narrow, float *y, long panel, long first,
                       long last) {
    long column = panel * COLUMNS, columns = least(COLUMNS, l->outputs - column);
    long words = COLUMNS >> l->is_bf16, pace = pieces(words * sizeof(float), pieces(last - first, ROWS));
    for (long input = 0; input < l->inputs; input += INPUTS_AT_ONCE) {
        long depth = least(INPUTS_AT_ONCE, l->inputs - input);
        const float *weight = l->weight + (panel * l->inputs + input) * words;
        const char *ahead = (const char *)(weight + depth * words);
        for (long row = first; row < last; row += ROWS, ahead += depth * pace) {
            float *place = y + row * l->outputs + column;
            Tile t = {{x + row * l->inputs + input, weight, l->inputs, depth}, .y = place,
                      .y_stride = l->outputs, .ahead = ahead, .pace = pace};
            if (input) t.start = place, t.start_stride = l->outputs;
            else if (l->bias) t.start = l->bias + column;
            if (input + depth == l->inputs)
                t.extra = (Factors){narrow + row * l->rank, l->up + column * l->rank, l->rank, l->rank};
            UNROLLED for (int r = 0; r < ROWS; r++) __builtin_prefetch(place + r * l->outputs, 1);
            fill_tile(l->is_bf16 ? bf16_tile : fp32_tile, &t, least(ROWS, last - row), columns);
        }
    }
}

/* x [count, inputs] to y [count, outputs]. */
void linear(const Layer *l, const float *x, float *y, long count, int threads) {
    if (!count) return;
    long panels = pieces(l->outputs, COLUMNS), block = pieces(count, pieces(count, ROWS_AT_ONCE));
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
                    Factors f = {own + row * l->inputs, l->down + column * l->inputs, l->inputs, l->inputs};
                    Tile t = {f, .y = narrow + row * l->rank + column, .y_stride = l->rank};
                    narrow_tile(&t, least(ROWS, rows - row));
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
    long panels = pieces(l->outputs, COLUMNS), size = panels * l->inputs * (COLUMNS >> l->is_bf16);
#pragma omp parallel for collapse(2) schedule(dynamic, 32) num_threads(threads)
    for (long expert = 0; expert < experts; expert++)
        for (long panel = 0; panel < panels; panel++) {
            Layer own = *l;
            own.weight += expert * size;
            long first = expert ? ends[expert - 1] : 0;
            if (first < ends[expert]) fill_panel(&own, x, NULL, y, panel, first, ends[expert]);
        }
}
