/* Matrix products for training, on weights as torch holds them.

A thread lays a block of weights out in panels, which stay in its cache while all the rows pass by.
*/

#include "tiles.h"

enum { BLOCK = 40 * 1024, DEPTH = 576 }; /* the floats in a block, and its most inputs */
enum { FEW = 32 }; /* rows */
enum { AHEAD = 16 }; /* rows of a weight that are being fetched while one is laid out */

/* x [rows, inputs] @ weight [outputs, inputs].T. One of the weight's two strides is 1. */
typedef struct {
    const float *x, *weight;
    long inputs, per_output, per_input;
} Term;

/* A rectangle of a term's weight. */
typedef struct {
    const Term *term;
    long output, outputs, input, inputs;
} Block;

static void lay_out(Block b, float *panels) {
    long per_output = b.term->per_output, per_input = b.term->per_input;
    const float *from = b.term->weight + b.output * per_output + b.input * per_input;
    long outputs = b.outputs / LANES * LANES, inputs = per_output == 1 ? b.inputs : b.inputs / LANES * LANES;
#define PLACE(output, input) \
    (panels + ((output) / COLUMNS * b.inputs + (input)) * COLUMNS + (output) % COLUMNS)
    if (per_output == 1)
        for (long input = 0; input < inputs; input++)
            for (unsigned long output = 0; output < outputs; output += LANES) {
                __builtin_prefetch(from + (input + AHEAD) * per_input + output);
                save(PLACE(output, input), load(from + input * per_input + output));
            }
    else
        for (unsigned long output = 0; output < outputs; output += LANES)
            for (long input = 0; input < inputs; input += LANES) {
                Vector square[LANES];
                UNROLLED for (int i = 0; i < LANES; i++)
                    square[i] = load(from + (output + i) * per_output + input);
                UNROLLED for (int i = 0; i < LANES; i++)
                    __builtin_prefetch(from + (output + LANES + i) * per_output + input, 0, 2);
                transpose(square);
                UNROLLED for (int i = 0; i < LANES; i++) save(PLACE(output, input + i), square[i]);
            }
    for (long output = 0; output < pieces(b.outputs, COLUMNS) * COLUMNS; output++) /* the ragged edges */
        for (long input = output < outputs ? inputs : 0; input < b.inputs; input++)
            *PLACE(output, input) = output < b.outputs ? from[output * per_output + input * per_input] : 0;
}

KERNEL(tile, WIDE, 0, 0)
KERNEL(slim_tile, 1, 0, 0) /* for a product with as few outputs as LoRA's rank */

/* Adds a block to rows [first, last) of y. `extra` is a second term in the same columns, or has no inputs. */
static void add_block(Block b, Block extra, const float *bias, float *y, long width, long first, long last) {
    float panels[BLOCK] __attribute__((aligned(64))), extras[BLOCK] __attribute__((aligned(64)));
    /* For a few rows, laying the weights out would take as long as the product. */
    int in_place = last - first <= FEW && b.term->per_output == 1 && b.outputs % COLUMNS == 0;
    if (!in_place) lay_out(b, panels);
    lay_out(extra, extras);
    long stride = b.term->inputs, rank = extra.inputs, step = in_place ? b.term->per_input : COLUMNS;
    for (long row = first; row < last; row += ROWS)
        for (long column = 0; column < b.outputs; column += COLUMNS) {
            float *place = y + row * width + b.output + column;
            const float *panel = in_place ? b.term->weight + b.input * step + b.output + column
                                          : panels + column * b.inputs;
            Tile t = {{b.term->x + row * stride + b.input, panel, stride, b.inputs, step},
                      {extra.term->x + row * rank, extras + column * rank, rank, rank, COLUMNS},
                      .y = place, .y_stride = width};
            Kernel *kernel = b.outputs - column <= LANES ? slim_tile : tile;
            if (b.input) t.start = place, t.start_stride = width;
            else if (bias) t.start = bias + b.output + column;
            UNROLLED for (int r = ROWS; r < 2 * ROWS; r++) __builtin_prefetch(place + r * width, 1, 2);
            fill_tile(kernel, &t, least(ROWS, last - row), least(COLUMNS, b.outputs - column));
        }
}

/* y [rows, outputs] = terms[0] + terms[1] + bias. The second term has from 0 to DEPTH inputs. */
void product(const Term terms[2], const float *bias, float *y, long rows, long outputs, int threads) {
    long inputs = terms[0].inputs, rank = terms[1].inputs;
    long depth = pieces(pieces(inputs, pieces(inputs, DEPTH)), LANES) * LANES;
    long together = BLOCK / COLUMNS / (depth > rank ? depth : rank) * COLUMNS;
    long panels = pieces(outputs, COLUMNS), tiles = pieces(rows, ROWS);
#pragma omp parallel num_threads(threads)
    { /* Each thread takes an equal run of tiles: the rest of a panel, whole panels, and the start of one. */
        long thread = omp_get_thread_num(), team = omp_get_num_threads();
        long from = panels * tiles * thread / team, to = panels * tiles * (thread + 1) / team;
        while (from < to) {
            long panel = from / tiles, count = from % tiles || to - from < tiles ? 1 : (to - from) / tiles;
            long first = from % tiles * ROWS, last = least(rows, (to - panel * tiles) * ROWS);
            long end = least((panel + count) * COLUMNS, outputs);
            for (long input = 0; input < inputs; input += depth)
                for (long output = panel * COLUMNS; output < end; output += together) {
                    long columns = least(together, end - output);
                    Block b = {terms, output, columns, input, least(depth, inputs - input)};
                    Block extra = {terms + 1, output, columns, 0, input + depth < inputs ? 0 : rank};
                    add_block(b, extra, bias, y, outputs, first, last);
                }
            from = (panel + count) * tiles;
        }
    }
}
