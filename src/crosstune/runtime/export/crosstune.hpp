// Runs an exported model. It needs C++17, and nothing but libmodel.so beside it.
#pragma once
#include <sys/mman.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <string>
#include <vector>

extern "C" {
void *crosstune_create(int64_t threads);
void crosstune_destroy(void *pool);
int64_t crosstune_run(void *pool, const void *run);
}

namespace crosstune {

struct Tensor {
  std::string name, dtype;  // NumPy's name for it.
  std::vector<int64_t> shape;
  std::vector<unsigned char> fixed;  // If there are any, the only bytes that an input may hold.

  size_t bytes() const {
    size_t size = dtype == "bool" ? 1 : std::stoi(dtype.substr(dtype.find_first_of("1368"))) / 8;
    for (int64_t extent : shape) size *= extent;
    return size;
  }
};

struct Address {
  int64_t region, offset;
};

struct Launch {
  void (*function)(int64_t, void **);
  int64_t tasks;
  std::vector<Address> addresses;
  const char *index_error;
};

// The model at one set of shapes.
struct Variant {
  std::vector<Tensor> inputs, outputs;
  std::vector<Launch> launches;

  bool accepts(const std::vector<const void *> &data) const {
    for (size_t n = 0; n < inputs.size(); n++)
      if (auto &x = inputs[n].fixed; !x.empty() && memcmp(data[n], x.data(), x.size())) return false;
    return true;
  }
};

struct Plan {
  const char *target;
  bool runs_here;
  int64_t threads;
  size_t weight_bytes, arena_bytes, local_bytes;
  std::vector<Variant> variants;
};

class Model {
 public:
  // With no `threads`, it takes those that it was tuned for. Every refusal is a runtime_error.
  Model(const Plan &plan, const std::string &weights_path, int64_t threads = 0)
      : plan_(plan), local_bytes_((plan.local_bytes / 4096 + 2) * 4096) {
    if (!plan.runs_here) throw std::runtime_error(std::string("this CPU cannot run ") + plan.target);
    threads = threads > 0 ? threads : plan.threads;
    weights_ = allocate(plan.weight_bytes);
    arena_ = allocate(plan.arena_bytes);
    local_ = allocate(local_bytes_ * threads);
    std::ifstream file(weights_path, std::ios::binary);
    if (!file.read(weights_.get(), plan.weight_bytes) || file.peek() != EOF)
      throw std::runtime_error(weights_path + " is missing, or is not this model's");
    for (const Variant &variant : plan.variants) {
      std::vector<Step> &steps = steps_.emplace_back();
      for (const Launch &x : variant.launches)
        steps.push_back({x.function, x.tasks, int64_t(x.addresses.size()), x.addresses.data()});
      if (steps.size() > status_.size()) status_.resize(steps.size());
    }
    pool_.reset(crosstune_create(threads));
    if (!pool_) throw std::runtime_error("the threads cannot be started");
  }

  // Each points to a tensor of that variant, in row-major order. Calls from several threads take turns.
  void run(const std::vector<const void *> &inputs, const std::vector<void *> &outputs,
           size_t number = 0) {
    if (number >= plan_.variants.size()) throw std::runtime_error("the model has no such variant");
    const Variant &variant = plan_.variants[number];
    if (inputs.size() != variant.inputs.size() || outputs.size() != variant.outputs.size())
      throw std::runtime_error("the model has another number of inputs or outputs");
    if (!variant.accepts(inputs))
      throw std::runtime_error("an input that decides a shape has other values than in tuning");
    std::vector<const void *> regions{weights_.get(), arena_.get()};
    regions.insert(regions.end(), inputs.begin(), inputs.end());
    regions.insert(regions.end(), outputs.begin(), outputs.end());
    std::lock_guard<std::mutex> turn(mutex_);
    const std::vector<Step> &steps = steps_[number];
    Run run{steps.data(), int64_t(steps.size()), regions.data(), local_.get(),
            local_bytes_, status_.data(),        nullptr};
    if (int64_t failed = crosstune_run(pool_.get(), &run); failed >= 0)
      throw std::runtime_error(variant.launches[failed].index_error);
  }

 private:
  // These two are laid out as the library's own.
  struct Step {
    void (*function)(int64_t, void **);
    int64_t tasks, count;
    const Address *addresses;
  };
  struct Run {
    const Step *steps;
    int64_t count;
    const void *const *regions;
    char *local;
    int64_t local_bytes;
    int32_t *status;
    void *times;
  };
  using Memory = std::shared_ptr<char>;

  // Zeroed, and on huge pages where the system allows.
  static Memory allocate(size_t size) {
    size = (size / (2 << 20) + 1) * (2 << 20);
    void *start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) throw std::runtime_error("there is not enough memory");
    madvise(start, size, MADV_HUGEPAGE);
    return Memory(static_cast<char *>(start), [size](char *memory) { munmap(memory, size); });
  }

  const Plan &plan_;
  std::vector<int32_t> status_;
  int64_t local_bytes_;
  Memory weights_, arena_, local_;
  std::vector<std::vector<Step>> steps_;
  std::mutex mutex_;
  std::unique_ptr<void, void (*)(void *)> pool_{nullptr, crosstune_destroy};
};

}  // namespace crosstune
