#include "op/listing.hpp"

#include "op/error.hpp"
#include "op/expr.hpp"

namespace kernship::core {
namespace {

bool is_constant(const OpData& op, uint32_t expr, int64_t value) {
  return op.exprs[expr].kind() == ExprKind::Int && op.exprs[expr].value() == value;
}

std::string pointer_text(const OpData& op, const Pointer& pointer) {
  std::string name = buffer_name(op, pointer.buffer());
  if (is_constant(op, pointer.offset(), 0)) return name;
  return cat(name, " + ", expr_text(op, pointer.offset()));
}

std::string dim_text(const OpData& op, const Dim3& dim) {
  return shape_text(op, {dim.x(), dim.y(), dim.z()});
}

std::string guard_text(const OpData& op, uint32_t guard) {
  return is_constant(op, guard, 1) ? "always" : "if " + expr_text(op, guard);
}

template <typename Tensor>
std::string tensor_text(const OpData& op, const Tensor& tensor) {
  return cat(tensor.name, ": ", dtype_name(tensor.dtype_code, tensor.dtype_bits),
             shape_text(op, tensor.sizes), " strides ", shape_text(op, tensor.strides));
}

std::string param_text(const OpData& op, const Alternative& launch, const Param& param) {
  const auto number = [&](const char* prefix) {
    return cat(prefix, param.bytes * 8, "(", expr_text(op, param.value), ")");
  };
  switch (param.kind) {
    case ParamKind::Pointer: return pointer_text(op, {param.index, param.value});
    case ParamKind::Null: return "null";
    case ParamKind::Int: return number("i");
    case ParamKind::UInt: return number("u");
    case ParamKind::Float: return number("f");
    case ParamKind::BFloat: return number("bf");
    case ParamKind::TensorMap: break;
  }
  const TensorMap& map = launch.tensor_maps[param.index];
  return cat("tma(", pointer_text(op, map.base), ", ", shape_text(op, map.sizes), ")");
}

std::string alternative_text(const OpData& op, const Alternative& launch) {
  const Dim3& cluster = launch.cluster;
  const bool plain = is_constant(op, cluster.x(), 1) && is_constant(op, cluster.y(), 1) &&
                     is_constant(op, cluster.z(), 1);
  const auto show = [&](const Param& p) { return p.name + "=" + param_text(op, launch, p); };
  return cat("      sm_", op.binaries[launch.binary].arch, " ", launch.label, ": ",
             guard_text(op, launch.guard), "\n        binary ", launch.binary, ", grid ",
             dim_text(op, launch.grid), ", block ", dim_text(op, launch.block),
             plain ? "" : ", cluster " + dim_text(op, cluster), ", shared ",
             expr_text(op, launch.shared_bytes), launch.cooperative ? ", cooperative" : "",
             launch.pdl ? ", pdl" : "", "\n        (", join(launch.params, ", ", show), ")\n");
}

std::string step_text(const OpData& op, const Step& step) {
  const std::string site = step.site.empty() ? "\n" : "  # " + step.site + "\n";
  if (step.kind == StepKind::Launch) {
    return cat("    launch ", step.name, site, join(step.alternatives, "", [&](const auto& launch) {
                 return alternative_text(op, launch);
               }));
  }
  const std::string span =
      cat(expr_text(op, step.bytes), " bytes at ", pointer_text(op, step.target));
  if (step.kind == StepKind::Copy) {
    return cat("    copy ", span, " from ", pointer_text(op, step.source), site);
  }
  return cat("    fill ", span, " with 0x", std::hex, step.pattern, site);
}

std::string signature_text(const OpData& op) {
  std::string text;
  for (const Input& input : op.inputs) {
    text += cat("  input  ", tensor_text(op, input),
                input.access == Access::Write       ? ", written"
                : input.access == Access::ShapeOnly ? ", shape only"
                                                    : "",
                "\n");
  }
  for (const Output& output : op.outputs) {
    text += cat("  output ", tensor_text(op, output),
                output.input < 0 ? "" : ", a view of " + op.inputs[output.input].name, "\n");
  }
  for (const Symbol& symbol : op.symbols) {
    if (symbol.kind == SymbolKind::FloatScalar) text += cat("  scalar ", symbol.name, ": float\n");
    if (symbol.kind == SymbolKind::IntScalar || symbol.kind == SymbolKind::Size) {
      text += cat(is_scalar(symbol) ? "  scalar " : "  size   ", symbol.name, ": ", symbol.min,
                  " to ", symbol.max, "\n");
    }
  }
  return text;
}

}  // namespace

std::string buffer_name(const OpData& op, size_t buffer) {
  if (buffer < op.inputs.size()) return op.inputs[buffer].name;
  if (buffer < first_temporary(op)) return op.outputs[buffer - op.inputs.size()].name;
  return cat("tmp", buffer - first_temporary(op));
}

std::string shape_text(const OpData& op, const std::vector<uint32_t>& exprs) {
  return cat("[", join(exprs, ", ", [&](uint32_t expr) { return expr_text(op, expr); }), "]");
}

std::string listing(const OpData& op) {
  std::string text = cat("op ", op.name, "\n", signature_text(op));
  for (size_t v = 0; v < op.variants.size(); ++v) {
    const Variant& variant = op.variants[v];
    text += cat("  variant ", v, ": ", guard_text(op, variant.guard), "\n");
    if (!variant.refusal.empty()) text += cat("    refused: ", variant.refusal, "\n");
    for (size_t t = 0; t < variant.temporaries.size(); ++t) {
      text += cat("    tmp", t, ": ", expr_text(op, variant.temporaries[t]), " bytes\n");
    }
    for (const Step& step : variant.steps) text += step_text(op, step);
  }
  for (size_t b = 0; b < op.binaries.size(); ++b) {
    const Binary& binary = op.binaries[b];
    text += cat("  binary ", b, ": ", binary.entry, ", sm_", binary.arch, " cubin of ",
                binary.cubin.size(), " bytes", binary.ptx.empty() ? "" : " and PTX", ", digest ",
                Digest::of(binary.cubin).hex().substr(0, 12), "\n");
  }
  return text;
}

}  // namespace kernship::core
