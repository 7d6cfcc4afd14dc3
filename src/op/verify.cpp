#include <algorithm>
#include <numeric>
#include <utility>

#include "op/cubin.hpp"
#include "op/error.hpp"
#include "op/expr.hpp"
#include "op/limits.hpp"
#include "op/op.hpp"
#include "op/product.hpp"
#include "op/text.hpp"

namespace kernship::core {
namespace {

constexpr size_t kMaxMapRank = 5;

// The moment of a call from which an expression has a value.
enum class Known : uint8_t { FromShapes, FromInputs, FromOutputs };

class Verifier {
 public:
  explicit Verifier(const OpData& op) : op_(op) {}

  void run() {
    check_name(op_.name);
    check_counts();
    require(!op_.variants.empty(), "it has no variant");
    check_exprs();
    check_signature();
    for (const Binary& binary : op_.binaries) check_binary(binary);
    for (const Variant& variant : op_.variants) {
      integer(variant.guard, Known::FromInputs);
      for (const uint32_t bytes : variant.temporaries) integer(bytes, Known::FromInputs);
      buffers_ = first_temporary(op_) + variant.temporaries.size();
      for (const Step& step : variant.steps) check_step(step);
    }
  }

 private:
  template <typename... Parts>
  void require(bool condition, const Parts&... parts) const {
    if (!condition) fail(KS_BAD_OP, "op '", op_.name, "' is invalid: ", parts...);
  }

  // Before any message quotes it.
  static void check_name(const std::string& name) {
    if (name.size() > kMaxNameBytes) {
      fail(KS_BAD_OP, "the op has a name of more than ", kMaxNameBytes, " bytes");
    }
    if (has_controls(name)) {
      const std::string_view line = std::string_view(name).substr(0, name.find('\n'));
      fail(KS_BAD_OP, "the op has a name with a control character: ", printable(line, ""));
    }
  }

  void at_most(size_t limit, size_t count, const char* things) const {
    require(count <= limit, "it has more than ", limit, " ", things);
  }

  void check_counts() const {
    at_most(kMaxTensors, first_held(op_), "tensors");
    at_most(kMaxHeld, op_.held.size(), "weights and states");
    at_most(kMaxSymbols, op_.symbols.size(), "symbols");
    at_most(kMaxExprs, op_.exprs.size(), "expressions");
    at_most(kMaxArchs, op_.archs.size(), "architectures");
    at_most(kMaxBinaries, op_.binaries.size(), "binaries");
    at_most(kMaxVariants, op_.variants.size(), "variants");
    size_t steps = 0;
    size_t alternatives = 0;
    for (const Variant& variant : op_.variants) {
      steps += variant.steps.size();
      for (const Step& step : variant.steps) alternatives += step.alternatives.size();
    }
    at_most(kMaxSteps, steps, "steps");
    at_most(kMaxAlternatives, alternatives, "alternatives");
  }

  void typed(uint32_t expr, Type type, Known by) const {
    require(expr < types_.size(), "expression ", expr, " does not exist");
    require(types_[expr] == type, "expression ", expr, " has the wrong type");
    require(known_[expr] <= by, "expression ", expr, " is needed before its symbols have values");
  }

  void integer(uint32_t expr, Known by = Known::FromOutputs) const { typed(expr, Type::Int, by); }

  [[nodiscard]] Known known(const Symbol& symbol) const {
    if (symbol.kind == SymbolKind::Size || is_scalar(symbol)) return Known::FromShapes;
    const bool of_output = symbol.kind == SymbolKind::Address && symbol.buffer >= op_.inputs.size();
    return of_output ? Known::FromOutputs : Known::FromInputs;
  }

  void check_exprs() {
    for (const Symbol& symbol : op_.symbols) {
      check_name(symbol.name);
      require(symbol.kind <= SymbolKind::MAX, "symbol ", symbol.name, " is of an unknown kind");
      require(symbol.min <= symbol.max, "symbol ", symbol.name, " has an empty range");
      require(symbol.kind != SymbolKind::Size || symbol.min >= 0, "size ", symbol.name,
              " may be negative");
      require(symbol.kind != SymbolKind::Address || symbol.buffer < first_held(op_), "symbol ",
              symbol.name, " names a tensor that does not exist");
      // No call checks an address against its range, and bounds on the workspace rely on that.
      require(
          symbol.kind != SymbolKind::Address || (symbol.min <= 0 && symbol.max >= kAlignment - 1),
          "the range of ", symbol.name, " leaves out some addresses");
    }
    for (const Expr& expr : op_.exprs) {
      types_.push_back(check_expr(expr, types_, op_.symbols));
      const int arity = operator_of(expr.kind()).arity;
      Known when = Known::FromShapes;
      if (expr.kind() == ExprKind::Symbol) when = known(op_.symbols[expr.value()]);
      if (arity > 0) when = known_[expr.a()];
      if (arity > 1) when = std::max(when, known_[expr.b()]);
      if (arity > 2) when = std::max(when, known_[expr.c()]);
      known_.push_back(when);
    }
  }

  template <typename Tensor>
  void check_type(const Tensor& tensor) const {
    check_name(tensor.name);
    require(tensor.dtype_bits >= 8 && std::has_single_bit(tensor.dtype_bits), tensor.name,
            " has elements of ", +tensor.dtype_bits, " bits");
    require(tensor.sizes.size() <= KS_MAX_RANK, tensor.name, " has more than ", KS_MAX_RANK,
            " dimensions");
    require(tensor.sizes.size() == tensor.strides.size(), tensor.name,
            " does not have one stride per size");
  }

  template <typename Tensor>
  void check_tensor(const Tensor& tensor) const {
    check_type(tensor);
    for (const uint32_t size : tensor.sizes) integer(size, Known::FromShapes);
    for (const uint32_t stride : tensor.strides) integer(stride, Known::FromShapes);
  }

  void check_held(const Held& held) const {
    check_type(held);
    require(held_bytes(held) >= 0, held.name, " is too large or is not dense");
    require(std::has_single_bit(held.alignment) && held.alignment <= kAlignment &&
                held.alignment >= held.dtype_bits / 8U,
            held.name, " has an alignment of ", held.alignment, " bytes");
  }

  void check_signature() const {
    check_name(op_.weights_file);
    check_name(op_.weights_checksum);
    for (const Held& held : op_.held) check_held(held);
    std::vector<bool> bound(op_.symbols.size());
    for (size_t i = 0; i < op_.inputs.size(); ++i) {
      const Input& input = op_.inputs[i];
      check_tensor(input);
      require(input.access <= Access::MAX, input.name, " has an unknown kind of access");
      require(input.same_as < static_cast<int64_t>(i), input.name, " repeats a later input");
      for (const auto* list : {&input.sizes, &input.strides}) {
        for (const uint32_t index : *list) {
          if (op_.exprs[index].kind() == ExprKind::Symbol) bound[op_.exprs[index].value()] = true;
        }
      }
    }
    for (size_t s = 0; s < op_.symbols.size(); ++s) {
      require(op_.symbols[s].kind != SymbolKind::Size || bound[s], "no input gives a value to ",
              op_.symbols[s].name);
    }
    for (const Output& output : op_.outputs) {
      check_tensor(output);
      if (output.input >= 0) {
        const auto base = static_cast<size_t>(output.input);
        const size_t inputs = op_.inputs.size();
        const bool of_output = base >= inputs && base < first_held(op_);
        require(of_output ? op_.outputs[base - inputs].input < 0 : base < first_temporary(op_),
                output.name, " is a view of an input that does not exist");
        integer(output.offset, Known::FromShapes);
        check_buffer(output.input, false);
      }
    }
  }

  void check_binary(const Binary& binary) {
    check_name(binary.entry);
    // The driver tells an image's kind by its first bytes, and would follow an ELF's offsets.
    require(!binary.ptx.starts_with('\x7f'), "the PTX of ", binary.entry, " is not text");
    require(std::ranges::count(op_.archs, binary.arch) == 1, binary.entry,
            " is built for an architecture that the op does not list");
    tables_.push_back(read_kernel_table(binary.cubin, binary.entry));
    require(tables_.back().arch == binary.arch, binary.entry, " is labelled sm_", binary.arch,
            ", and its cubin is for sm_", tables_.back().arch);
  }

  void check_buffer(size_t buffer, bool written) const {
    if (buffer < op_.inputs.size()) {
      const Input& input = op_.inputs[buffer];
      require(input.access == Access::Write || (input.access == Access::Read && !written),
              input.name, " is used in a way that the signature does not declare");
    } else if (buffer < first_held(op_)) {
      require(op_.outputs[buffer - op_.inputs.size()].input < 0,
              "a step addresses an output that is only a view");
    } else if (buffer < first_temporary(op_)) {
      const Held& held = op_.held[buffer - first_held(op_)];
      require(held.written || !written, held.name, " is written, and is not declared as state");
    } else {
      require(buffer < buffers_, "buffer ", buffer, " does not exist");
    }
  }

  void check_pointer(const Pointer& pointer, bool written) const {
    check_buffer(pointer.buffer(), written);
    integer(pointer.offset());
  }

  void check_step(const Step& step) {
    check_name(step.name);
    check_name(step.site);
    require(step.kind <= StepKind::MAX, "a step is of an unknown kind");
    const bool multiplies = step.kind == StepKind::Product;
    require(step.product.size() == (multiplies ? 1 : 0), "step ", step.name,
            " must describe one product exactly if it is one");
    require((step.kind == StepKind::Launch) != step.alternatives.empty(), "step ", step.name,
            " must have alternatives exactly if it is a launch");
    for (const Alternative& alternative : step.alternatives) check_alternative(alternative);
    if (multiplies) check_product(step.product.front());
    if (multiplies || step.kind == StepKind::Launch) return;
    check_pointer(step.target, true);
    integer(step.bytes);
    if (step.kind == StepKind::Copy) check_pointer(step.source, false);
    require(step.pattern_bytes <= 4 && std::has_single_bit(step.pattern_bytes),
            "a fill has a pattern of ", +step.pattern_bytes, " bytes");
  }

  void check_product(const ProductData& product) const {
    const std::string_view flaw = flaw_of(product);
    require(flaw.empty(), "a product ", flaw);
    for (const uint32_t size : {product.batches, product.rows, product.columns, product.depth}) {
      integer(size);
    }
    for (const Matrix& matrix : product.matrices) {
      check_pointer(matrix.start, matrix.role == MatrixRole::Out);
      integer(matrix.leading);
      integer(matrix.batch_stride);
    }
    require(product.scratch < 0 || (std::cmp_greater_equal(product.scratch, first_temporary(op_)) &&
                                    std::cmp_less(product.scratch, buffers_)),
            "a product's scratch memory is not a temporary");
  }

  void check_alternative(const Alternative& launch) {
    check_name(launch.label);
    require(launch.binary < op_.binaries.size(), "binary ", launch.binary, " does not exist");
    integer(launch.guard);
    integer(launch.shared_bytes);
    for (const Dim3& dim : {launch.grid, launch.block, launch.cluster}) {
      for (const uint32_t extent : {dim.x(), dim.y(), dim.z()}) integer(extent);
    }
    const std::string& entry = op_.binaries[launch.binary].entry;
    const std::vector<uint32_t>& expected = tables_[launch.binary].param_bytes;
    const std::vector<uint32_t> passed = param_widths(launch, entry);
    require(passed.size() == expected.size(), "it passes ", passed.size(), " parameters to ", entry,
            ", whose cubin takes ", expected.size());
    for (size_t i = 0; i < expected.size(); ++i) {
      require(passed[i] == expected[i], "it passes ", passed[i], " bytes for parameter ", i, " of ",
              entry, ", whose cubin takes ", expected[i]);
    }
    for (const Param& param : launch.params) {
      require(check_param(param, launch), "parameter ", param.name, " of ", entry, " cannot have ",
              param.bytes, " bytes");
    }
    const size_t bytes = std::accumulate(passed.begin(), passed.end(), size_t{0});
    require(bytes <= kMaxParamBytes, "it passes ", bytes, " bytes to ", entry, ", and CUDA allows ",
            kMaxParamBytes);
    at_most(kMaxAllParamBytes, param_bytes_ += bytes, "bytes of parameters");
    for (const TensorMap& map : launch.tensor_maps) check_map(map);
  }

  // Without the members of structs, which must lie inside theirs.
  [[nodiscard]] std::vector<uint32_t> param_widths(const Alternative& launch,
                                                   const std::string& entry) const {
    std::vector<uint32_t> widths;
    int64_t used = 0;  // of the struct that members go into
    int64_t room = 0;
    for (const Param& param : launch.params) {
      check_name(param.name);
      if (param.member_at < 0) {
        widths.push_back(param.bytes);
        used = 0;
        room = param.kind == ParamKind::Struct ? param.bytes : 0;
      } else {
        const int64_t start = std::exchange(used, int64_t{param.member_at} + param.bytes);
        require(param.kind != ParamKind::Struct && start <= param.member_at && used <= room,
                "member ", param.name, " of ", entry, " has no room of its own in a struct");
      }
    }
    return widths;
  }

  // Returns whether the width suits the kind.
  [[nodiscard]] bool check_param(const Param& param, const Alternative& launch) const {
    const bool word = param.bytes <= 8 && std::has_single_bit(param.bytes);
    switch (param.kind) {
      case ParamKind::Pointer: check_pointer({param.index, param.value}, false); [[fallthrough]];
      case ParamKind::RandomState:
      case ParamKind::Null: return param.bytes == 8;
      case ParamKind::Int:
      case ParamKind::UInt: integer(param.value); return word;
      case ParamKind::Float:
      case ParamKind::BFloat:
        typed(param.value, Type::Float, Known::FromOutputs);
        return param.kind == ParamKind::Float ? word && param.bytes > 1 : param.bytes == 2;
      case ParamKind::TensorMap:
        require(param.index < launch.tensor_maps.size(), "a tensor map does not exist");
        return param.bytes == 128;
      case ParamKind::Struct: return param.bytes > 0 && param.bytes <= kMaxParamBytes;
    }
    return false;
  }

  void check_map(const TensorMap& map) const {
    const size_t rank = map.sizes.size();
    require(rank >= 1 && rank <= kMaxMapRank && map.strides.size() == rank - 1 &&
                map.box.size() == rank && map.element_strides.size() == rank,
            "the lists of a tensor map disagree on its rank");
    // The last values of these enumerations in CUDA 13.
    require(map.dtype <= 15 && map.interleave <= 2 && map.swizzle <= 6 && map.l2_promotion <= 3 &&
                map.oob_fill <= 1,
            "a tensor map has an unknown type or mode");
    check_pointer(map.base, false);
    for (const uint32_t size : map.sizes) integer(size);
    for (const uint32_t stride : map.strides) integer(stride);
  }

  const OpData& op_;
  std::vector<Type> types_;
  std::vector<Known> known_;
  std::vector<KernelTable> tables_;
  size_t buffers_ = 0;
  size_t param_bytes_ = 0;
};

}  // namespace

void verify(const OpData& op) { Verifier(op).run(); }

}  // namespace kernship::core
