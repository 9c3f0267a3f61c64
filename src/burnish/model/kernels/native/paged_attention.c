/* Attention for a decode step on a CPU, which reads the pages of mixers/paged_cache.py in place.

A page holds PAGE tokens. For one layer it has keys [kv heads, key dim, PAGE], so that a vector spans tokens,
and then values [kv heads, PAGE, value dim], whose rows are padded to a multiple of PADDED.
*/

#include "vectors.h"

enum { PAGE = 16, PADDED = 32, ROWS = 4 }; /* ROWS query heads share each load of a key or a value */

typedef struct {
    const float *data;
    long head, token; /* strides */
} Heads;

typedef struct {
    float *const *pages; /* [branches, width] */
    const long *branches, *positions; /* [tokens] */
    long tokens, width;
    long offset; /* of the layer within a page */
    long heads, kv_heads, key_dim, value_dim, window;
    Heads query, key, value; /* if there is no key, an earlier layer has stored them */
    const float *sinks;
    float scale, softcap;
} Step;

static long padded(long dim) { return pieces(dim, PADDED) * PADDED; }

static float *keys_of(const Step *s, long token, long page, long head) {
    return s->pages[s->branches[token] * s->width + page] + s->offset + head * s->key_dim * PAGE;
}

static float *values_of(const Step *s, long token, long page, long head) {
    return keys_of(s, token, page, s->kv_heads) + head * PAGE * padded(s->value_dim);
}

static void store(const Step *s, long token, long head) {
    long page = s->positions[token] / PAGE, slot = s->positions[token] % PAGE, row = padded(s->value_dim);
    const float *key = s->key.data + head * s->key.head + token * s->key.token;
    const float *value = s->value.data + head * s->value.head + token * s->value.token;
    float *keys = keys_of(s, token, page, head), *values = values_of(s, token, page, head) + slot * row;
    for (long d = 0; d < s->key_dim; d++) keys[d * PAGE + slot] = key[d];
    for (long d = 0; d < row; d++) values[d] = d < s->value_dim ? value[d] : 0;
}

/* The products of ROWS queries [key dim, ROWS] with a page's keys. `next` is fetched meanwhile. */
static void score(const float *queries, const float *keys, const float *next, long dim, Vector out[][ROWS]) {
    Vector sums[PAGE / LANES][ROWS] = {0};
    for (long d = 0; d < dim; d++) {
        __builtin_prefetch(next + d * PAGE);
        for (int part = 0; part < PAGE / LANES; part++)
            for (int row = 0; row < ROWS; row++)
                sums[part][row] += queries[d * ROWS + row] * load(keys + d * PAGE + part * LANES);
    }
    memcpy(out, sums, sizeof sums);
}

/* Adds the values in slots [from, to) of a page, by their weights, to out [ROWS, dim]. */
static void mix(const Vector weights[][ROWS], const float *values, const float *next, long from, long to,
                long dim, float *out) {
    for (long d = 0; d < dim; d += 2 * LANES) {
        Vector sums[ROWS][2] = {0};
        for (long slot = from; slot < to; slot++) {
            const float *weight = (const float *)weights[slot / LANES] + slot % LANES;
            for (int half = 0; half < 2; half++) {
                __builtin_prefetch(next + slot * dim + d + half * LANES);
                Vector value = load(values + slot * dim + d + half * LANES);
                for (int row = 0; row < ROWS; row++) sums[row][half] += weight[row * LANES] * value;
            }
        }
        for (int row = 0; row < ROWS; row++)
            for (int half = 0; half < 2; half++) {
                float *place = out + row * dim + d + half * LANES;
                save(place, load(place) + sums[row][half]);
            }
    }
}

/* Turns one row's scores into weights that are not yet normalised, and returns their sum. */
static float to_weights(Vector scores[][ROWS], long count, long row, long from, long to, float softcap,
                        float sink) {
    if (softcap)
        for (long i = 0; i < count; i++) scores[i][row] = softcap * vector_tanh(scores[i][row] / softcap);
    for (long i = 0; i < from; i++) scores[i / LANES][row][i % LANES] = -INFINITY;
    for (long i = to; i < count * LANES; i++) scores[i / LANES][row][i % LANES] = -INFINITY;
    Vector most = splat(sink), sum = {0};
    for (long i = 0; i < count; i++) most = larger(scores[i][row], most);
    float peak = largest(most);
    for (long i = 0; i < count; i++) sum += scores[i][row] = vector_exp(scores[i][row] - peak);
    return total(sum) + expf(sink - peak);
}

/* `rows` query heads from `head` on, which share a key head, for one token. */
static void attend_rows(const Step *s, long token, long head, long rows, Vector scores[][ROWS], float *out) {
    long to = s->positions[token] + 1, from = s->window && s->window < to ? to - s->window : 0;
    long first = from / PAGE, last = (to - 1) / PAGE, shared = head / (s->heads / s->kv_heads);
    long dim = padded(s->value_dim), parts = PAGE / LANES;
    float queries[s->key_dim * ROWS], mixed[ROWS * dim], sums[ROWS];
    memset(queries, 0, sizeof queries);
    memset(mixed, 0, sizeof mixed);
    for (long row = 0; row < rows; row++) {
        const float *query = s->query.data + (head + row) * s->query.head + token * s->query.token;
        for (long d = 0; d < s->key_dim; d++) queries[d * ROWS + row] = query[d] * s->scale;
    }
    for (long page = first; page <= last; page++) {
        const float *next =
            page < last ? keys_of(s, token, page + 1, shared) : values_of(s, token, first, shared);
        score(queries, keys_of(s, token, page, shared), next, s->key_dim, scores + (page - first) * parts);
    }
    for (long row = 0; row < rows; row++)
        sums[row] = to_weights(scores, (last - first + 1) * parts, row, from - first * PAGE,
                               to - first * PAGE, s->softcap, s->sinks ? s->sinks[head + row] : -INFINITY);
    for (long page = first; page <= last; page++)
        mix(scores + (page - first) * parts, values_of(s, token, page, shared),
            values_of(s, token, page < last ? page + 1 : page, shared), page == first ? from % PAGE : 0,
            page == last ? to - last * PAGE : PAGE, dim, mixed);
    for (long row = 0; row < rows; row++)
        for (long d = 0; d < s->value_dim; d++)
            out[(token * s->heads + head + row) * s->value_dim + d] = mixed[row * dim + d] / sums[row];
}

/* Stores the step's keys and values, and writes out [tokens, heads, value dim].
   `scratch` is aligned for vectors, and has ROWS * width * PAGE floats for each thread. */
void paged_attention(const Step *s, float *out, float *scratch, int threads) {
    long sharers = s->heads / s->kv_heads, tasks = s->tokens * s->kv_heads;
#pragma omp parallel num_threads(threads)
    {
        void *scores = scratch + omp_get_thread_num() * ROWS * s->width * PAGE;
        if (s->key.data) {
#pragma omp for
            for (long task = 0; task < tasks; task++) store(s, task % s->tokens, task / s->tokens);
        }
        /* Neighbouring tokens come in turn, since they share pages. */
#pragma omp for schedule(guided)
        for (long task = 0; task < tasks; task++)
            for (long row = 0; row < sharers; row += ROWS)
                attend_rows(s, task % s->tokens, task / s->tokens * sharers + row,
                            least(ROWS, sharers - row), scores, out);
    }
}
