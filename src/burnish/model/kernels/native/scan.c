/* One decode step of the recurrences in mixers/scan.py. Its time goes on moving the states to and from
memory, which torch does three times and this does once.
*/

enum { LINE = 16 }; /* the floats in a cache line */

/* The shapes are those in scan.py. `heads` are of one group, `fade` is exp(decay), and `rows` all differ. */
void scan_step(float *states, const long *rows, const float *query, const float *key, const float *value,
               const float *fade, const float *rate, float *output, long tokens, long groups, long key_dim,
               long heads, long value_dim, long gates, long is_delta, int threads) {
    long width = heads * value_dim, size = key_dim * width;
#pragma omp parallel for num_threads(threads)
    for (long task = 0; task < tokens * groups; task++) {
        float *state = states + (rows[task / groups] * groups + task % groups) * size;
        float *restrict out = output + task * width, written[width];
        const float *q = query + task * key_dim, *k = key + task * key_dim, *f = fade + task * heads * gates;
        for (long i = 0; i < width; i++) written[i] = value[task * width + i], out[i] = 0;
        for (long d = 0; is_delta && d < key_dim; d++)
            for (long head = 0; head < heads; head++) {
                float share = k[d] * f[head * gates + (gates > 1) * d];
                for (long i = head * value_dim; i < (head + 1) * value_dim; i++)
                    written[i] -= share * state[d * width + i];
            }
        for (long head = 0; head < heads; head++)
            for (long i = head * value_dim; i < (head + 1) * value_dim; i++)
                written[i] *= rate[task * heads + head];
        for (long d = 0; d < key_dim; d++) {
            float *restrict own = state + d * width, writes = k[d], reads = q[d];
            for (long i = 0; is_delta && i < width; i += LINE) __builtin_prefetch(own + size + i, 0, 2);
            for (long head = 0; head < heads; head++) {
                float kept = f[head * gates + (gates > 1) * d];
                for (long i = head * value_dim; i < (head + 1) * value_dim; i++) {
                    own[i] = kept * own[i] + writes * written[i];
                    out[i] += reads * own[i];
                }
            }
        }
    }
}
