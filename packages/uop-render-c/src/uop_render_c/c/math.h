static inline f32 exp2_f32(f32 x) { return exp2f(x); }

static inline f32xN exp2_f32xN(f32xN x) { return (f32xN){EACH(exp2f(x[L]))}; }

static inline f32 log2_f32(f32 x) { return log2f(x); }

static inline f32xN log2_f32xN(f32xN x) { return (f32xN){EACH(log2f(x[L]))}; }

static inline f32 sin_f32(f32 x) { return sinf(x); }

static inline f32xN sin_f32xN(f32xN x) { return (f32xN){EACH(sinf(x[L]))}; }

static inline f32 cos_f32(f32 x) { return cosf(x); }

static inline f32xN cos_f32xN(f32xN x) { return (f32xN){EACH(cosf(x[L]))}; }

static inline f32 exp_f32(f32 x) { return expf(x); }

static inline f32xN exp_f32xN(f32xN x) { return (f32xN){EACH(expf(x[L]))}; }

static inline f32 log_f32(f32 x) { return logf(x); }

static inline f32xN log_f32xN(f32xN x) { return (f32xN){EACH(logf(x[L]))}; }

static inline f32 expm1_f32(f32 x) { return expm1f(x); }

static inline f32xN expm1_f32xN(f32xN x) { return (f32xN){EACH(expm1f(x[L]))}; }

static inline f32 log1p_f32(f32 x) { return log1pf(x); }

static inline f32xN log1p_f32xN(f32xN x) { return (f32xN){EACH(log1pf(x[L]))}; }

static inline f32 tanh_f32(f32 x) { return tanhf(x); }

static inline f32xN tanh_f32xN(f32xN x) { return (f32xN){EACH(tanhf(x[L]))}; }

static inline f32 erf_f32(f32 x) { return erff(x); }

static inline f32xN erf_f32xN(f32xN x) { return (f32xN){EACH(erff(x[L]))}; }

static inline f32xN sigmoid_f32xN(f32xN x) { return 1 / (1 + exp_f32xN(-x)); }
