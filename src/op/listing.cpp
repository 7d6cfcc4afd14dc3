#include "op/listing.hpp"

#include "op/error.hpp"
#include "op/expr.hpp"
#include "op/limits.hpp"
#include "op/product.hpp"
#include "op/text.hpp"

namespace kernship::core {
namespace {

// Stops taking lines when it is full, which also spares the work of making them.
class Page {
 public:
  template <typename Items, typename Write>
  void each(const Items& items, Write write) {
    for (size_t i = 0; i < items.size() && !full(); ++i) write(items[i], i);
  }

  template <typename... Parts>
  void add(const Parts&... parts) {
    text_ += cat(parts...);
  }

  std::string finish() && {
    if (full()) add("... (the listing stops at ", kMaxListing >> 20, " MiB)\n");
    return std::move(text_);
  }

 private:
  [[nodiscard]] bool full() const { return text_.size() > kMaxListing; }

  std::string text_;
};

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
    case ParamKind::RandomState: return "the random state";
    case ParamKind::Int: return number("i");
    case ParamKind::UInt: return number("u");
    case ParamKind::Float: return number("f");
    case ParamKind::BFloat: return number("bf");
    case ParamKind::Struct: return cat("struct(", param.bytes, " bytes)");
    case ParamKind::TensorMap: break;
  }
  const TensorMap& map = launch.tensor_maps[param.index];
  return cat("tma(", pointer_text(op, map.base), ", ", shape_text(op, map.sizes), ")");
}

std::string alternative_text(const OpData& op, const Alternative& launch) {
  const Dim3& cluster = launch.cluster;
  const bool plain = is_constant(op, cluster.x(), 1) && is_constant(op, cluster.y(), 1) &&
                     is_constant(op, cluster.z(), 1);
  const auto show = [&](const Param& p) {
    return cat(p.name, p.member_at < 0 ? "" : cat("@", p.member_at), "=",
               param_text(op, launch, p));
  };
  return cat("      sm_", op.binaries[launch.binary].arch, " ", launch.label, ": ",
             guard_text(op, launch.guard), "\n        binary ", launch.binary, ", grid ",
             dim_text(op, launch.grid), ", block ", dim_text(op, launch.block),
             plain ? "" : ", cluster " + dim_text(op, cluster), ", shared ",
             expr_text(op, launch.shared_bytes), launch.cooperative ? ", cooperative" : "",
             launch.pdl ? ", pdl" : "", "\n        (", join(launch.params, ", ", show, kMaxListing),
             ")\n");
}

std::string matrix_text(const OpData& op, const Matrix& matrix) {
  const std::string layout =
      cat(matrix.by_columns ? ", columns " : ", rows ", expr_text(op, matrix.leading),
          " apart, batches ", expr_text(op, matrix.batch_stride), " apart");
  return cat("        ", fb::EnumNameMatrixRole(matrix.role), ": ",
             dtype_name(matrix.dtype_code, matrix.dtype_bits), " at ",
             pointer_text(op, matrix.start), matrix.role < MatrixRole::Bias ? layout : "", "\n");
}

std::string product_text(const OpData& op, const ProductData& product) {
  return cat("      ", shape_text(op, {product.batches, product.rows, product.depth}), " by ",
             shape_text(op, {product.batches, product.depth, product.columns}),
             product.alpha == 1 ? "" : cat(", alpha ", product.alpha),
             product.beta == 1 ? "" : cat(", beta ", product.beta), product.fast ? ", fast" : "",
             product.scratch < 0 ? "" : ", scratch " + buffer_name(op, product.scratch), "\n",
             join(product.matrices, "", [&](const Matrix& m) { return matrix_text(op, m); }));
}

void add_step(Page& page, const OpData& op, const Step& step) {
  const std::string site = step.site.empty() ? "\n" : "  # " + step.site + "\n";
  if (step.kind == StepKind::Launch) {
    page.add("    launch ", step.name, site);
    page.each(step.alternatives,
              [&](const Alternative& launch, size_t) { page.add(alternative_text(op, launch)); });
    return;
  }
  if (step.kind == StepKind::Product) {
    page.add("    multiply by ", kCublasLt, site, product_text(op, step.product.front()));
    return;
  }
  const std::string span =
      cat(expr_text(op, step.bytes), " bytes at ", pointer_text(op, step.target));
  if (step.kind == StepKind::Copy) {
    page.add("    copy ", span, " from ", pointer_text(op, step.source), site);
  } else {
    page.add("    fill ", span, " with 0x", std::hex, step.pattern, site);
  }
}

void add_signature(Page& page, const OpData& op) {
  page.each(op.inputs, [&](const Input& input, size_t) {
    page.add("  input  ", tensor_text(op, input),
             input.access == Access::Write       ? ", written"
             : input.access == Access::ShapeOnly ? ", shape only"
                                                 : "",
             "\n");
  });
  page.each(op.outputs, [&](const Output& output, size_t) {
    page.add("  output ", tensor_text(op, output),
             output.input < 0 ? "" : ", a view of " + tensor_name(op, output.input), "\n");
  });
  page.each(op.held, [&](const Held& held, size_t) {
    page.add(held.written ? "  state  " : "  weight ", held_text(held), "\n");
  });
  page.each(op.symbols, [&](const Symbol& symbol, size_t) {
    if (symbol.kind == SymbolKind::FloatScalar) page.add("  scalar ", symbol.name, ": float\n");
    if (symbol.kind == SymbolKind::IntScalar || symbol.kind == SymbolKind::Size) {
      page.add(is_scalar(symbol) ? "  scalar " : "  size   ", symbol.name, ": ", symbol.min, " to ",
               symbol.max, "\n");
    }
  });
}

}  // namespace

std::string buffer_name(const OpData& op, size_t buffer) {
  if (buffer < first_temporary(op)) return tensor_name(op, buffer);
  return cat("tmp", buffer - first_temporary(op));
}

std::string held_text(const Held& held) {
  return cat(held.name, ": ", dtype_name(held.dtype_code, held.dtype_bits), "[",
             join(held.sizes, ", ", std::identity{}), "] strides [",
             join(held.strides, ", ", std::identity{}), "], aligned to ", held.alignment);
}

std::string step_name(const Step& step) {
  return step.site.empty() ? step.name : cat(step.name, " at ", step.site);
}

std::string shape_text(const OpData& op, const std::vector<uint32_t>& exprs) {
  return cat("[", join(exprs, ", ", [&](uint32_t expr) { return expr_text(op, expr); }), "]");
}

std::string listing(const OpData& op) {
  Page page;
  page.add("op ", op.name, "\n");
  if (has_products(op)) page.add("  needs  ", kCublasLt, "\n");
  add_signature(page, op);
  page.each(op.variants, [&](const Variant& variant, size_t v) {
    page.add("  variant ", v, ": ", guard_text(op, variant.guard), "\n");
    if (!variant.refusal.empty()) {
      page.add("    refused: ", printable(variant.refusal, "             "), "\n");
    }
    page.each(variant.temporaries, [&](uint32_t bytes, size_t t) {
      page.add("    tmp", t, ": ", expr_text(op, bytes), " bytes\n");
    });
    page.each(variant.steps, [&](const Step& step, size_t) { add_step(page, op, step); });
  });
  page.each(op.binaries, [&](const Binary& binary, size_t b) {
    page.add("  binary ", b, ": ", binary.entry, ", sm_", binary.arch, " cubin of ",
             binary.cubin.size(), " bytes", binary.ptx.empty() ? "" : " and PTX", ", digest ",
             Digest::of(binary.cubin).hex().substr(0, 12), "\n");
  });
  return std::move(page).finish();
}

}  // namespace kernship::core
