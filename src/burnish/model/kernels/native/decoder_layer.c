/* A decode step of one layer like Llama's, made of the other kernels. engines/whole_layers.py calls it. */

void linear(const void *layer, const float *x, float *y, long count, int threads);
void paged_attention(const void *step, float *out, float *scratch, int threads);
void rms_norm(const float *x, const float *weight, float *y, long rows, long size, float epsilon,
              int threads);
void rotate(const float *x, const float *cos, const float *sin, float *y, long tokens, long heads, long dim,
            long transposed, int threads);
void swiglu(const float *gate, const float *up, float *y, long size, int threads);

typedef struct {
    const float *weight;
    float epsilon;
} Norm;

typedef struct {
    const void *query, *key, *value, *output, *gate, *up, *down;
    Norm first, second, of_query, of_key; /* the last two may have no weight */
    long hidden, heads, kv_heads, dim, inner;
} DecoderLayer;

/* `work` has five parts of `part` floats. `step` expects queries, keys and values in the first three. */
void decoder_layer(const DecoderLayer *l, const void *step, float *scratch, const float *x, const float *cos,
                   const float *sin, float *y, float *work, long part, long tokens, int threads) {
    float *query = work, *key = work + part, *value = work + 2 * part;
    float *a = work + 3 * part, *b = work + 4 * part; /* for results on their way to the next kernel */
    rms_norm(x, l->first.weight, a, tokens, l->hidden, l->first.epsilon, threads);
    for (int is_key = 0; is_key < 2; is_key++) {
        long heads = is_key ? l->kv_heads : l->heads;
        Norm norm = is_key ? l->of_key : l->of_query;
        linear(is_key ? l->key : l->query, a, b, tokens, threads);
        if (norm.weight) rms_norm(b, norm.weight, value, tokens * heads, l->dim, norm.epsilon, threads);
        rotate(norm.weight ? value : b, cos, sin, is_key ? key : query, tokens, heads, l->dim, 0, threads);
    }
    linear(l->value, a, value, tokens, threads);
    paged_attention(step, a, scratch, threads);
    linear(l->output, a, y, tokens, threads);
    for (long i = 0; i < tokens * l->hidden; i++) y[i] += x[i];

    float *gate = query, *up = key;
    rms_norm(y, l->second.weight, a, tokens, l->hidden, l->second.epsilon, threads);
    linear(l->gate, a, gate, tokens, threads);
    linear(l->up, a, up, tokens, threads);
    swiglu(gate, up, a, tokens * l->inner, threads);
    linear(l->down, a, b, tokens, threads);
    for (long i = 0; i < tokens * l->hidden; i++) y[i] += b[i];
}
