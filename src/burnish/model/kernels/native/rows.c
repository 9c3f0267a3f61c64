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

void rms_norm(const float *x, const float *weight, float *y, long rows, long size, float epsilon, int threads) {
#pragma omp parallel for num_threads(threads) if (rows * size > 32768)
    for (long row = 0; row < rows; row++) {
        const float *own = x + row * size;
        Vector squares = {0};
        for (long i = 0; i < size; i += LANES) squares += piece(own, i, size, 0) * piece(own, i, size, 0);
        float scale = 1 / sqrtf(total(squares) / size + epsilon);
        for (long i = 0; i < size; i++) y[row * size + i] = own[i] * scale * weight[i];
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
                if (i + LANES <= size) save(own + i, weights);
                else memcpy(own + i, &weights, (size - i) * sizeof(float));
            }
            sums += part, moments += moment;
        }
        float sum = total(sums), share = 1 / sum;
        for (long i = 0; i < size; i++) own[i] *= share;
        entropy[row] = logf(sum) - total(moments) * share;
        likeliest[row] = best;
    }
}
