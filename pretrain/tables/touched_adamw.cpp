// AdamW for the listed rows of a rank's table shards. checkpoint/idle_rows.py explains how an idle row is caught up.
// A row's result depends only on its own values, and not on the thread, the order or the layout.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

// One row of an UpdateHistory.
struct Update {
  double decay, step_size, root_correction, keep, drift, offset, squared_offset;
};

// The same fields as _Pass in touched_adamw.py.
struct Pass {
  // For each table, its [shard_rows, width] matrix. Row r is row r % shard_rows of table r / shard_rows.
  float **weights, **exp_avg, **exp_avg_sq;
  int32_t* last_update;
  // For each row, its gradient for the newest update if that is still to be applied, or else null.
  const float** gradients;
  const Update* history;
  int64_t shard_rows, width, updates, horizon, threads;
  double beta1, beta2, eps, margin, gradient_scale;
};

namespace {

// Values are handled in blocks, which stay in the first-level cache and are replayed only if they need it.
constexpr int64_t BLOCK = 64, FLOATS_PER_CACHE_LINE = 16;
// Waking the other threads costs more than this many values do.
constexpr int64_t PARALLEL_FROM = 1 << 16;

// Brings a row from update `last` to the newest one, as if it had no gradient since.
class CatchUp {
 public:
  CatchUp(const Pass& pass, int64_t last) : pass_(pass), last_(last) {
    const Update& since = pass.history[last];
    keep_ = since.keep;
    drift_ = since.drift;
    // Without drift the offset only has to keep 0 / 0 away.
    offset_ = since.drift ? since.offset / since.drift : 1;
    smallest_root_ = since.drift ? pass.margin * std::sqrt(since.squared_offset / since.drift) : 0;
  }

  void weights(const float* w, const float* m, const float* v, float* __restrict out, int64_t n) const {
    const float keep = keep_, drift = drift_, offset = offset_, smallest_root = smallest_root_;
    int near_epsilon = 0;
#pragma omp simd reduction(| : near_epsilon)
    for (int64_t i = 0; i < n; ++i) {
      const float root = std::sqrt(v[i]);
      near_epsilon |= (m[i] != 0) & (root < smallest_root);
      out[i] = keep * w[i] - drift * m[i] / (root + offset);
    }
    if (near_epsilon) replay(w, m, v, out, n);
  }

 private:
  void replay(const float* w, const float* m, const float* v, float* __restrict out, int64_t n) const {
    double current[BLOCK], root[BLOCK];
    for (int64_t i = 0; i < n; ++i) current[i] = w[i], root[i] = std::sqrt(v[i]);
    const int64_t end = std::min(pass_.updates, last_ + pass_.horizon);
    double moment_scale = 1, root_scale = 1;
    for (int64_t number = last_ + 1; number <= end; ++number) {
      moment_scale *= pass_.beta1;
      root_scale *= std::sqrt(pass_.beta2);
      const Update& update = pass_.history[number];
      const double decay = update.decay, step = update.step_size * moment_scale, eps = pass_.eps;
      const double scale = update.root_correction * root_scale;
      for (int64_t i = 0; i < n; ++i) current[i] = decay * current[i] - step * m[i] / (root[i] * scale + eps);
    }
    for (int64_t i = 0; i < n; ++i) out[i] = current[i] * pass_.history[end].keep;
  }

  const Pass& pass_;
  int64_t last_;
  float keep_, drift_, offset_, smallest_root_;
};

void store(const float* values, void* out, int64_t at, int64_t n, bool bf16) {
  if (!bf16) {
    std::memcpy(static_cast<float*>(out) + at, values, n * sizeof(float));
    return;
  }
  uint16_t* __restrict halves = static_cast<uint16_t*>(out) + at;
  for (int64_t i = 0; i < n; ++i) {
    uint32_t bits;
    std::memcpy(&bits, values + i, sizeof bits);
    // To nearest, with ties to even, as torch rounds.
    halves[i] = values[i] != values[i] ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  }
}

struct Row {
  float *w, *m, *v;

  Row(const Pass& pass, int64_t row) {
    const int64_t table = row / pass.shard_rows, start = row % pass.shard_rows * pass.width;
    w = pass.weights[table] + start, m = pass.exp_avg[table] + start, v = pass.exp_avg_sq[table] + start;
  }
};

// Applies the row's pending gradient, if it has one. `before` is the pass as of the previous update.
// Rows lie far apart, so the hardware cannot foresee the `next` one. It is fetched while this one is computed.
void visit(const Pass& pass, const Pass& before, int64_t row, int64_t next, void* out, int64_t at, bool bf16) {
  const float* gradient = pass.gradients[row];
  const Row own(pass, row), ahead(pass, next);
  __builtin_prefetch(pass.last_update + next);
  const int64_t last = pass.last_update[row];
  const Pass& target = gradient ? before : pass;
  const int64_t idle = target.updates - last;
  const CatchUp catch_up(target, last);
  const Update& update = pass.history[pass.updates];
  const float decay = update.decay, step = update.step_size, correction = update.root_correction, eps = pass.eps;
  const float old_m = std::pow(pass.beta1, idle + 1), new_m = 1 - pass.beta1;
  const float old_v = std::pow(pass.beta2, idle + 1), new_v = 1 - pass.beta2, scale = pass.gradient_scale;

  for (int64_t column = 0; column < pass.width; column += BLOCK) {
    const int64_t n = std::min(BLOCK, pass.width - column);
    float *w = own.w + column, *m = own.m + column, *v = own.v + column;
    for (int64_t i = column; i < column + n; i += FLOATS_PER_CACHE_LINE) {
      __builtin_prefetch(ahead.w + i);
      __builtin_prefetch(ahead.m + i);
      __builtin_prefetch(ahead.v + i);
    }
    float caught_up[BLOCK];
    const float* current = idle ? caught_up : w;
    if (idle) catch_up.weights(w, m, v, caught_up, n);
    if (gradient) {
#pragma omp simd
      for (int64_t i = 0; i < n; ++i) {
        const float g = gradient[column + i] * scale;
        m[i] = old_m * m[i] + new_m * g;
        v[i] = old_v * v[i] + new_v * g * g;
        w[i] = decay * current[i] - step * m[i] / (std::sqrt(v[i]) * correction + eps);
      }
      current = w;
    }
    if (out) store(current, out, at + column, n, bf16);
  }
  if (gradient) {
    pass.last_update[row] = pass.updates;
    pass.gradients[row] = nullptr;
  }
}

}  // namespace

// `rows` are distinct. If `out` is not null it gets their current values. A row with no gradient is never written.
extern "C" void visit_rows(const Pass* pass, const Update* previous_history, const int64_t* rows, int64_t count,
                           void* out, int64_t bf16) {
  Pass before = *pass;
  before.history = previous_history;
  before.updates -= 1;
#pragma omp parallel for schedule(dynamic, 32) num_threads(pass->threads) if (count * pass->width > PARALLEL_FROM)
  for (int64_t i = 0; i < count; ++i)
    visit(*pass, before, rows[i], rows[std::min(i + 1, count - 1)], out, i * pass->width, bf16);
}
