/* Attention over a packed tree, and its gradient. mixers/tree_kernel.py calls it.

A block of queries lies across the lanes of two vectors, so keys and values are read where they are, and
softmax never sums across lanes. A block visits only its own nodes and the ancestors of its first one.
Each run of keys is summed apart, or a long context's small weights would round away.
*/

#include "vectors.h"

enum { BLOCK = 2 * LANES, ROWS = 6, LONGEST_RUN = 8 * ROWS }; /* a run's values stay in the nearest cache */

/* The queries are the last nodes. Both dims are multiples of BLOCK. */
typedef struct {
    const float *query, *key, *value; /* [queries, heads, dim], and [kv heads, nodes, dim] twice */
    const long *ends, *positions; /* of each node. Its subtree is [node, end) */
    float *out; /* [queries, heads, value dim] */
    float *totals; /* the log of each softmax's sum [heads, padded queries] */
    long queries, nodes, heads, kv_heads, dim, value_dim, window;
    float scale;
} Tree;

typedef Vector Row[2]; /* a value for each query of a block */
typedef struct { long node, length; } Run;

/* One head of one block. The scores have a row for each key of the runs. */
typedef struct {
    long head, first, count, runs, seen;
    const float *keys, *values;
    Run *run;
    Row *scores;
} Block;

INLINED void add_rows(float *c, long c_row, const float *a, long a_row, long a_step, const float *b,
                      long b_row, long depth, int adds, int rows) {
    Vector sums[ROWS][2];
#define EACH_SUM UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int half = 0; half < 2; half++)
    EACH_SUM sums[r][half] = splat(0);
    for (long i = 0; i < depth; i++, a += a_step, b += b_row)
        EACH_SUM sums[r][half] += a[r * a_row] * load(b + half * LANES);
    if (adds) EACH_SUM sums[r][half] += load(c + r * c_row + half * LANES);
    EACH_SUM save(c + r * c_row + half * LANES, sums[r][half]);
}

/* c [rows, BLOCK] = a [rows, depth] @ b [depth, BLOCK], plus c if it `adds`. Each is followed by its
   strides, in floats. */
static void multiply(void *c, long c_row, const void *a, long a_row, long a_step, const void *b, long b_row,
                     long rows, long depth, int adds) {
    for (long row = 0; row < rows; row += ROWS)
        UNROLLED for (int height = 1; height <= ROWS; height++)
            if (least(ROWS, rows - row) == height)
                add_rows((float *)c + row * c_row, c_row, (const float *)a + row * a_row, a_row, a_step, b,
                         b_row, depth, adds, height);
}

/* Copies a block's part of a tensor [queries, heads, dim] to [dim] rows if it `reads`, and otherwise back.
   Each query is multiplied by its factor. */
static void exchange(const Tree *t, const Block *b, float *tensor, Row *rows, long dim, const Row factor,
                     int reads) {
    for (long half = 0; half < 2; half++)
        for (long d = 0; d < dim; d += LANES) {
            Vector square[LANES];
            float *corner = tensor + ((b->first + half * LANES) * t->heads + b->head) * dim + d;
            long count = b->count - half * LANES;
            UNROLLED for (int i = 0; i < LANES; i++)
                if (reads) square[i] = i < count ? load(corner + i * t->heads * dim) : splat(0);
                else square[i] = rows[d + i][half] * factor[half];
            transpose(square);
            UNROLLED for (int i = 0; i < LANES; i++)
                if (reads) rows[d + i][half] = square[i] * factor[half];
                else if (i < count) save(corner + i * t->heads * dim, square[i]);
        }
}

#define EACH_RUN(b) for (long i = 0, row = 0; i < (b).runs; row += (b).run[i++].length)

/* Finds a block's keys, and scores them. One that a query does not see gets -inf. */
static Block scored(const Tree *t, long head, long first, Run *runs, Row *scores) {
    long shared = head / (t->heads / t->kv_heads), start = first + t->nodes - t->queries;
    Block b = {head, first, least(BLOCK, t->queries - first), 0, 0, t->key + shared * t->nodes * t->dim,
               t->value + shared * t->nodes * t->value_dim, runs, scores};
    Integers nodes[2], positions[2];
    long lowest = t->positions[start], window = t->window ?: t->nodes;
    for (long q = 0; q < BLOCK; q++) {
        long node = nodes[q / LANES][q % LANES] = start + least(q, b.count - 1);
        lowest = least(lowest, positions[q / LANES][q % LANES] = t->positions[node]);
    }
    for (long node = 0; node < start + b.count; node = t->ends[node] <= start ? t->ends[node] : node + 1) {
        if (t->ends[node] <= start || lowest - t->positions[node] >= window) continue;
        Run *last = runs + b.runs - 1;
        if (b.runs && last->node + last->length == node && last->length < LONGEST_RUN) last->length++;
        else runs[b.runs++] = (Run){node, 1};
        b.seen++;
    }
    Row queries[t->dim];
    exchange(t, &b, (float *)t->query, queries, t->dim, (Row){splat(t->scale), splat(t->scale)}, 1);
    EACH_RUN(b) {
        multiply(scores + row, BLOCK, b.keys + runs[i].node * t->dim, t->dim, 1, queries, BLOCK,
                 runs[i].length, t->dim, 0);
        for (int k = 0, node = runs[i].node; k < runs[i].length; k++, node++)
            for (int half = 0; half < 2; half++) {
                Integers sees = (nodes[half] >= node) & (nodes[half] < (int)t->ends[node]) &
                                (positions[half] < (int)(t->positions[node] + window));
                scores[row + k][half] = where(sees, scores[row + k][half], splat(-INFINITY));
            }
    }
    return b;
}

/* sums [dim] = the block's keys or values, by a weight for each. */
static void mix(const Block *b, const float *states, long dim, Row *weights, Row *sums) {
    EACH_RUN(*b) multiply(sums, BLOCK, states + b->run[i].node * dim, 1, dim, weights + row, BLOCK, dim,
                          b->run[i].length, i > 0);
}

/* Adds to the gradient [heads, nodes, dim] of the block's keys or values: weights @ its part of `tensor`. */
static void spread(const Tree *t, const Block *b, float *gradient, long dim, Row *weights,
                   const float *tensor) {
    EACH_RUN(*b) for (long d = 0; d < dim; d += BLOCK)
        multiply(gradient + (b->head * t->nodes + b->run[i].node) * dim + d, dim, weights + row, BLOCK, 1,
                 tensor + (b->first * t->heads + b->head) * dim + d, t->heads * dim, b->run[i].length,
                 b->count, 1);
}

static float *totals_of(const Tree *t, const Block *b) {
    return t->totals + b->head * pieces(t->queries, BLOCK) * BLOCK + b->first;
}

/* A thread's part of `scratch`, which has 5 * LANES floats for each thread and node. */
static Row *own(const Tree *t, float *scratch) {
    return (Row *)(scratch + omp_get_thread_num() * t->nodes * 5 * LANES);
}

void tree_attention(const Tree *t, float *scratch, int threads) {
#pragma omp parallel for collapse(2) schedule(dynamic, 4) num_threads(threads)
    for (long head = 0; head < t->heads; head++)
        for (long first = 0; first < t->queries; first += BLOCK) {
            Row *scores = own(t, scratch), shares, mixed[t->value_dim];
            Block b = scored(t, head, first, (Run *)(scores + 2 * t->nodes), scores);
            for (int half = 0; half < 2; half++) {
                Vector most = splat(-INFINITY), sum = {0};
                for (long k = 0; k < b.seen; k++) most = larger(scores[k][half], most);
                EACH_RUN(b) {
                    Vector part = {0};
                    for (long k = row; k < row + b.run[i].length; k++)
                        part += scores[k][half] = vector_exp(scores[k][half] - most);
                    sum += part;
                }
                for (int q = 0; q < LANES; q++) totals_of(t, &b)[half * LANES + q] = most[q] + logf(sum[q]);
                shares[half] = 1 / sum;
            }
            mix(&b, b.values, t->value_dim, scores, mixed);
            exchange(t, &b, t->out, mixed, t->value_dim, shares, 0);
        }
}

/* Each query head adds to gradients of its own for the keys and values, so the threads change no sum. */
void tree_attention_backward(const Tree *t, float *of_out, float *of_query, float *of_key, float *of_value,
                             float *scratch, int threads) {
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (long head = 0; head < t->heads; head++)
        for (long first = 0; first < t->queries; first += BLOCK) {
            Row *weights = own(t, scratch), *slopes = weights + t->nodes, ones = {splat(1), splat(1)};
            Row gradients[t->value_dim], mixed[t->dim];
            Block b = scored(t, head, first, (Run *)(slopes + t->nodes), weights);
            exchange(t, &b, of_out, gradients, t->value_dim, ones, 1);
            EACH_RUN(b) multiply(slopes + row, BLOCK, b.values + b.run[i].node * t->value_dim, t->value_dim,
                                 1, gradients, BLOCK, b.run[i].length, t->value_dim, 0);
            for (int half = 0; half < 2; half++) {
                Vector total = load(totals_of(t, &b) + half * LANES), mean = {0};
                EACH_RUN(b) {
                    Vector part = {0};
                    for (long k = row; k < row + b.run[i].length; k++)
                        part += slopes[k][half] * (weights[k][half] = vector_exp(weights[k][half] - total));
                    mean += part;
                }
                for (long k = 0; k < b.seen; k++)
                    slopes[k][half] = (slopes[k][half] - mean) * weights[k][half] * t->scale;
            }
            mix(&b, b.keys, t->dim, slopes, mixed);
            exchange(t, &b, of_query, mixed, t->dim, ones, 0);
            spread(t, &b, of_key, t->dim, slopes, t->query);
            spread(t, &b, of_value, t->value_dim, weights, of_out);
        }
}
