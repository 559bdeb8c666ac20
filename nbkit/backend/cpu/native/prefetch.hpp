// Asks for a stretch of memory a few lines at a time, so that it comes while arithmetic goes on.
class Prefetcher {
 public:
  Prefetcher(const float* first, Index size, Index turns) : next_(first), lines_(ceil_div(size, 16 * turns)) {}

  inline __attribute__((always_inline)) void turn() {
    for (Index line = 0; line < lines_; ++line, next_ += 16) prefetch(next_);
  }

 private:
  const float* next_;
  Index lines_;
};

// The same for many stretches, one after another.
class PrefetchQueue {
 public:
  // What does not fit in the queue is left out.
  void add(const float* from, Index size) {
    if (count_ == int(std::size(stretches_))) return;
    stretches_[count_++] = {from, size};
    lines_ += ceil_div(size, LINE);
  }

  void spread_over(Index turns) { lines_a_turn_ = ceil_div(lines_, turns); }

  void fetch_some() {
    for (Index left = lines_a_turn_; next_ < count_; ++next_, done_ = 0)
      for (; done_ < stretches_[next_].size; done_ += LINE) {
        if (!left--) return;
        prefetch(stretches_[next_].from + done_);
      }
  }

 private:
  static constexpr Index LINE = 16;
  struct { const float* from; Index size; } stretches_[256];
  int count_ = 0, next_ = 0;
  Index lines_ = 0, lines_a_turn_ = 0, done_ = 0;
};
