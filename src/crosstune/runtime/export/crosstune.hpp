// A C++17 wrapper of crosstune.h. It needs nothing but the model's library beside it.
#ifndef CROSSTUNE_HPP
#define CROSSTUNE_HPP
// Programs rely on this header to bring all of these.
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

#include "crosstune.h"

namespace crosstune {

struct Tensor {
  std::string name, dtype;  // NumPy's name for it.
  std::vector<int64_t> shape;  // In a model for ranges, an extent that varies is -1.
  std::vector<unsigned char> fixed;  // If there are any, the only bytes that an input may hold.

  size_t bytes() const {
    size_t size = dtype == "bool" ? 1 : std::stoi(dtype.substr(dtype.find_first_of("1368"))) / 8;
    for (int64_t extent : shape) size *= extent;
    return size;
  }
};

using Address = crosstune_address;
using Shapes = std::vector<std::vector<int64_t>>;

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

// A description of the library's plan. Changing it changes nothing but the default of `threads`.
struct Plan {
  const crosstune_plan *native;
  const char *target;
  bool runs_here;
  int64_t threads;
  size_t weight_bytes, arena_bytes, local_bytes;
  std::vector<Variant> variants;

  explicit Plan(const crosstune_plan *plan)
      : native(plan), target(plan->target), runs_here(!crosstune_plan_lacks(plan)),
        threads(plan->threads), weight_bytes(plan->weight_bytes), arena_bytes(plan->arena_bytes),
        local_bytes(plan->local_bytes) {
    for (auto *x = plan->variants; x < plan->variants + plan->variant_count; x++) {
      variants.push_back({tensors(x->inputs, x->input_count), tensors(x->outputs, x->output_count), {}});
      for (int64_t n = 0; n < x->step_count; n++) {
        auto [function, tasks, count, first] = x->steps[n];
        variants.back().launches.push_back({function, tasks, {first, first + count}, x->step_errors[n]});
      }
    }
  }

 private:
  static std::vector<Tensor> tensors(const crosstune_tensor *x, int64_t count) {
    std::vector<Tensor> found;
    for (; count--; x++) {
      auto *fixed = static_cast<const unsigned char *>(x->fixed);
      found.push_back({x->name, x->dtype, {x->shape, x->shape + x->rank},
                       {fixed, fixed + (fixed ? x->bytes : 0)}});
    }
    return found;
  }
};

// Every refusal is a runtime_error.
class Model {
 public:
  // The last three are those of `crosstune_model_open`.
  Model(const Plan &plan, const std::string &weights_path, int64_t threads = 0, int64_t streams = 1,
        bool shared = false)
      : plan_(plan.native) {
    if (const char *flag = crosstune_plan_lacks(plan_))
      throw std::runtime_error(std::string("this CPU cannot run ") + plan.target + ": it lacks " + flag);
    if (threads <= 0) threads = plan.threads == plan_->threads ? 0 : plan.threads;
    crosstune_model *model;
    const char *message;
    if (crosstune_model_open(plan_, weights_path.c_str(), 0, threads, streams, shared, &model, &message))
      throw std::runtime_error(weights_path + ": " + message);
    model_.reset(model);
  }

  // Each points to a tensor of that variant, in row-major order. Any thread may call it.
  void run(const std::vector<const void *> &inputs, const std::vector<void *> &outputs,
           size_t number = 0) {
    check_counts(inputs, outputs);
    const char *message;
    if (crosstune_model_run(model_.get(), number, inputs.data(), outputs.data(), &message))
      throw std::runtime_error(message);
  }

  // Those of the outputs, for inputs of these shapes.
  Shapes output_shapes(const Shapes &shapes) const {
    const crosstune_variant &any = *plan_->variants;
    Shapes found;
    std::vector<int64_t> extents(1);
    for (int64_t n = 0; n < any.output_count; n++) extents.resize(extents.size() + any.outputs[n].rank);
    const char *message;
    if (crosstune_plan_output_shapes(plan_, flat(shapes).data(), extents.data(), &message))
      throw std::runtime_error(message);
    for (int64_t n = 0, *next = extents.data(); n < any.output_count; next += any.outputs[n++].rank)
      found.emplace_back(next, next + any.outputs[n].rank);
    return found;
  }

  // With the inputs' shapes in the place of a variant, as a model for ranges needs.
  void run_shaped(const Shapes &shapes, const std::vector<const void *> &inputs,
                  const std::vector<void *> &outputs) {
    check_counts(inputs, outputs);
    const char *message;
    if (crosstune_model_run_shaped(model_.get(), flat(shapes).data(), inputs.data(), outputs.data(), &message))
      throw std::runtime_error(message);
  }

  int64_t threads() const { return crosstune_model_threads(model_.get()); }

 private:
  friend class Sequence;

  void check_counts(const std::vector<const void *> &inputs, const std::vector<void *> &outputs) const {
    const crosstune_variant &any = *plan_->variants;
    if (int64_t(inputs.size()) != any.input_count || int64_t(outputs.size()) != any.output_count)
      throw std::runtime_error("the model has another number of inputs or outputs");
  }

  std::vector<int64_t> flat(const Shapes &shapes) const {
    const crosstune_variant &any = *plan_->variants;
    bool fits = int64_t(shapes.size()) == any.input_count;
    std::vector<int64_t> extents;
    for (size_t n = 0; fits && n < shapes.size(); n++) {
      fits = int64_t(shapes[n].size()) == any.inputs[n].rank;
      extents.insert(extents.end(), shapes[n].begin(), shapes[n].end());
    }
    if (!fits) throw std::runtime_error("the model has another number of inputs or of axes");
    extents.push_back(0);  // So that it has an address even if all are scalars.
    return extents;
  }

  const crosstune_plan *plan_;
  std::unique_ptr<crosstune_model, void (*)(crosstune_model *)> model_{nullptr, crosstune_model_close};
};

// Tokens that a language model has read. The model has to outlive it.
class Sequence {
 public:
  explicit Sequence(Model &model) {
    crosstune_sequence *sequence;
    const char *message;
    if (crosstune_sequence_open(model.model_.get(), &sequence, &message)) throw std::runtime_error(message);
    sequence_.reset(sequence);
    width_ = model.plan_->variants->outputs->shape[1];
  }

  // It gives the logits that follow the last of them.
  std::vector<float> extend(const std::vector<int64_t> &tokens) {
    std::vector<float> logits(width_);
    const char *message = "there are no tokens";
    if (tokens.empty() ||
        crosstune_sequence_extend(sequence_.get(), tokens.data(), tokens.size(), 1, logits.data(), &message))
      throw std::runtime_error(message);
    return logits;
  }

  void rewind(int64_t length) {
    const char *message;
    if (crosstune_sequence_rewind(sequence_.get(), length, &message)) throw std::runtime_error(message);
  }

  int64_t length() const { return crosstune_sequence_length(sequence_.get()); }

 private:
  int64_t width_;
  std::unique_ptr<crosstune_sequence, void (*)(crosstune_sequence *)> sequence_{nullptr, crosstune_sequence_close};
};

}  // namespace crosstune
#endif
