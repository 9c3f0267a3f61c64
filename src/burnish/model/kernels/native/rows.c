/* Functions of one row at a time, each in place of several passes through memory. */

#include "vectors.h"

enum { SUMMED_APART = 1024 }; /* added one by one, a vocabulary's long tail would round away */

/* The vector at `place` in a row, filled up with `filler` past the row's end. */
static inline Vector piece(const float *row, long place, long size, float filler) {
    if (place + LANES <= size) return load(row + place);
    Vector x = splat(filler);
    memcpy(&x, row + place, (size - place) * sizeof(float));
    return x;
}

static inline void save_piece(float *row, long place, long size, Vector x) {
    if (place + LANES <= size) save(row + place, x);
    else memcpy(row + place, &x, (size - place) * sizeof(float));
}

static inline float dot(const float *a, const float *b, long size) {
    Vector sums = {0};
    for (long i = 0; i < size; i += LANES) sums += piece(a, i, size, 0) * piece(b, i, size, 0);
    return total(sums);
}

void rms_norm(const float *x, const float *weight, float *y, long rows, long size, float epsilon,
              int threads) {
#pragma omp parallel for num_threads(threads) if (rows * size > 32768)
    for (long row = 0; row < rows; row++) {
        const float *own = x + row * size;
        float scale = 1 / sqrtf(dot(own, own, size) / size + epsilon);
        for (long i = 0; i < size; i++) y[row * size + i] = own[i] * scale * weight[i];
    }
}

void rms_norm_backward(const float *x, const float *weight, const float *of_y, float *of_x, long rows,
                       long size, float epsilon, int threads) {
#pragma omp parallel for num_threads(threads) if (rows * size > 32768)
    for (long row = 0; row < rows; row++) {
        const float *own = x + row * size;
        float *slope = of_x + row * size, scale = 1 / sqrtf(dot(own, own, size) / size + epsilon);
        for (long i = 0; i < size; i++) slope[i] = of_y[row * size + i] * weight[i] * scale;
        float along = dot(slope, own, size) * scale * scale / size;
        for (long i = 0; i < size; i++) slope[i] -= along * own[i];
    }
}

static inline Vector sigmoid(Vector x) { return 1 / (1 + vector_exp(-larger(splat(-87), x))); }

/* y = silu(gate) * up */
void swiglu(const float *gate, const float *up, float *y, long size, int threads) {
#pragma omp parallel for num_threads(threads) if (size > 16384)
    for (long i = 0; i < size; i += LANES) {
        Vector x = piece(gate, i, size, 0);
        save_piece(y, i, size, x * sigmoid(x) * piece(up, i, size, 0));
    }
}

void swiglu_backward(const float *gate, const float *up, const float *of_y, float *of_gate, float *of_up,
                     long size, int threads) {
#pragma omp parallel for num_threads(threads) if (size > 16384)
    for (long i = 0; i < size; i += LANES) {
        Vector x = piece(gate, i, size, 0), share = sigmoid(x), slope = piece(of_y, i, size, 0) * share;
        save_piece(of_gate, i, size, slope * piece(up, i, size, 0) * (1 + x * (1 - share)));
        save_piece(of_up, i, size, slope * x);
    }
}

/* The rotary embedding of x [tokens, heads, dim] by cos and sin [tokens, dim], or else its transpose. */
void rotate(const float *x, const float *cos, const float *sin, float *restrict y, long tokens, long heads,
            long dim, long transposed, int threads) {
    long half = dim / 2;
#pragma omp parallel for num_threads(threads) if (tokens * heads * dim > 32768)
    for (long row = 0; row < tokens * heads; row++) {
        const float *own = x + row * dim, *c = cos + row / heads * dim, *s = sin + row / heads * dim;
        float *out = y + row * dim;
        for (long i = 0; i < half; i++) {
            out[i] = own[i] * c[i] + own[half + i] * (transposed ? s[half + i] : -s[i]);
            out[half + i] = own[half + i] * c[half + i] + own[i] * (transposed ? -s[i] : s[half + i]);
        }
    }
}

/* Overwrites logits with the probabilities at a temperature. Gives each row's entropy and likeliest id. */
void softmax(float *logits, float *entropy, long *likeliest, long rows, long size, float temperature,
             int threads) {
#pragma omp parallel for num_threads(threads)
    for (long row = 0; row < rows; row++) {
        float *own = logits + row * size;
        Vector most = splat(-INFINITY), sums = {0}, moments = {0};
        for (long i = 0; i < size; i += LANES) most = larger(piece(own, i, size, -INFINITY), most);
        float peak = largest(most);
        long best = 0;
        while (best < size - 1 && own[best] != peak) best++;
        for (long start = 0; start < size; start += SUMMED_APART) {
            Vector part = {0}, moment = {0};
            for (long i = start; i < size && i < start + SUMMED_APART; i += LANES) {
                Vector shifted = (piece(own, i, size, -INFINITY) - peak) * (1 / temperature);
                Vector weights = vector_exp(shifted);
                part += weights;
                moment += weights * larger(shifted, splat(-100));
                save_piece(own, i, size, weights);
            }
            sums += part, moments += moment;
        }
        float sum = total(sums), share = 1 / sum;
        for (long i = 0; i < size; i++) own[i] *= share;
        entropy[row] = logf(sum) - total(moments) * share;
        likeliest[row] = best;
    }
}
