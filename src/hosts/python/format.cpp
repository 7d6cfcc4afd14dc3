// The tables of op.fbs as Python classes.
#include "hosts/python/bindings.hpp"
#include "op/cubin.hpp"
#include "op/expr.hpp"
#include "op/file.hpp"
#include "op/listing.hpp"
#include "op/product.hpp"

namespace kernship::core {
namespace {

template <typename Enum, size_t Count>
void enumeration(nb::module_& module, const char* name, const Enum (&values)[Count],
                 const char* (*name_of)(Enum)) {
  nb::enum_<Enum> binding(module, name);
  for (const Enum value : values) binding.value(name_of(value), value);
}

// A class that takes its fields as keyword arguments.
template <typename T>
nb::class_<T> table(nb::module_& module, const char* name) {
  return nb::class_<T>(module, name)
      .def("__init__", [](nb::pointer_and_handle<T> self, const nb::kwargs& fields) {
        new (self.p) T();
        nb::inst_mark_ready(self.h);
        for (const auto [key, value] : fields) nb::setattr(self.h, key, value);
      });
}

template <typename T>
nb::class_<T> tensor_table(nb::module_& module, const char* name) {
  return table<T>(module, name)
      .def_rw("name", &T::name)
      .def_rw("dtype_code", &T::dtype_code)
      .def_rw("dtype_bits", &T::dtype_bits)
      .def_rw("sizes", &T::sizes)
      .def_rw("strides", &T::strides);
}

void bind_signature(nb::module_& module) {
  nb::class_<Expr>(module, "Expr")
      .def(nb::init<ExprKind, uint32_t, uint32_t, uint32_t, int64_t>(), nb::arg("kind"),
           nb::arg("a") = 0, nb::arg("b") = 0, nb::arg("c") = 0, nb::arg("value") = 0)
      .def_prop_ro("kind", &Expr::kind)
      .def_prop_ro("value", &Expr::value)
      .def_prop_ro("operands", [](const Expr& expr) {
        std::vector operands{expr.a(), expr.b(), expr.c()};
        operands.resize(operator_of(expr.kind()).arity);
        return operands;
      });
  table<Symbol>(module, "Symbol")
      .def_rw("name", &Symbol::name)
      .def_rw("kind", &Symbol::kind)
      .def_rw("min", &Symbol::min)
      .def_rw("max", &Symbol::max)
      .def_rw("buffer", &Symbol::buffer);
  tensor_table<Input>(module, "Input")
      .def_rw("access", &Input::access)
      .def_rw("storage", &Input::storage)
      .def_rw("same_as", &Input::same_as);
  tensor_table<Output>(module, "Output")
      .def_rw("input", &Output::input)
      .def_rw("offset", &Output::offset);
  tensor_table<Held>(module, "Held")
      .def_rw("written", &Held::written)
      .def_rw("alignment", &Held::alignment);
}

void bind_product(nb::module_& module) {
  table<Matrix>(module, "Matrix")
      .def_rw("role", &Matrix::role)
      .def_rw("start", &Matrix::start)
      .def_rw("dtype_code", &Matrix::dtype_code)
      .def_rw("dtype_bits", &Matrix::dtype_bits)
      .def_rw("by_columns", &Matrix::by_columns)
      .def_rw("leading", &Matrix::leading)
      .def_rw("batch_stride", &Matrix::batch_stride);
  table<ProductData>(module, "Product")
      .def_rw("batches", &ProductData::batches)
      .def_rw("rows", &ProductData::rows)
      .def_rw("columns", &ProductData::columns)
      .def_rw("depth", &ProductData::depth)
      .def_rw("matrices", &ProductData::matrices)
      .def_rw("alpha", &ProductData::alpha)
      .def_rw("beta", &ProductData::beta)
      .def_rw("fast", &ProductData::fast)
      .def_rw("scratch", &ProductData::scratch);
}

void bind_steps(nb::module_& module) {
  nb::class_<Pointer>(module, "Pointer").def(nb::init<uint32_t, uint32_t>());
  nb::class_<Dim3>(module, "Dim3").def(nb::init<uint32_t, uint32_t, uint32_t>());
  table<Param>(module, "Param")
      .def_rw("name", &Param::name)
      .def_rw("kind", &Param::kind)
      .def_rw("bytes", &Param::bytes)
      .def_rw("value", &Param::value)
      .def_rw("index", &Param::index)
      .def_rw("member_at", &Param::member_at);
  table<TensorMap>(module, "TensorMap")
      .def_rw("base", &TensorMap::base)
      .def_rw("dtype", &TensorMap::dtype)
      .def_rw("sizes", &TensorMap::sizes)
      .def_rw("strides", &TensorMap::strides)
      .def_rw("box", &TensorMap::box)
      .def_rw("element_strides", &TensorMap::element_strides)
      .def_rw("interleave", &TensorMap::interleave)
      .def_rw("swizzle", &TensorMap::swizzle)
      .def_rw("l2_promotion", &TensorMap::l2_promotion)
      .def_rw("oob_fill", &TensorMap::oob_fill);
  table<Alternative>(module, "Alternative")
      .def_rw("label", &Alternative::label)
      .def_rw("guard", &Alternative::guard)
      .def_rw("binary", &Alternative::binary)
      .def_rw("grid", &Alternative::grid)
      .def_rw("block", &Alternative::block)
      .def_rw("cluster", &Alternative::cluster)
      .def_rw("shared_bytes", &Alternative::shared_bytes)
      .def_rw("cooperative", &Alternative::cooperative)
      .def_rw("pdl", &Alternative::pdl)
      .def_rw("params", &Alternative::params)
      .def_rw("tensor_maps", &Alternative::tensor_maps);
  bind_product(module);
  table<Step>(module, "Step")
      .def_rw("kind", &Step::kind)
      .def_rw("name", &Step::name)
      .def_rw("site", &Step::site)
      .def_rw("alternatives", &Step::alternatives)
      .def_rw("target", &Step::target)
      .def_rw("source", &Step::source)
      .def_rw("bytes", &Step::bytes)
      .def_rw("pattern", &Step::pattern)
      .def_rw("pattern_bytes", &Step::pattern_bytes)
      .def_rw("product", &Step::product);
  table<Variant>(module, "Variant")
      .def_rw("guard", &Variant::guard)
      .def_rw("refusal", &Variant::refusal)
      .def_rw("temporaries", &Variant::temporaries)
      .def_rw("steps", &Variant::steps);
}

void bind_op(nb::module_& module) {
  table<Binary>(module, "Binary")
      .def_rw("entry", &Binary::entry)
      .def_rw("arch", &Binary::arch)
      .def_rw("ptx", &Binary::ptx)
      .def_rw("source", &Binary::source)
      .def_prop_rw(
          "cubin", [](const Binary& binary) { return bytes_of(binary.cubin); },
          [](Binary& binary, const nb::bytes& cubin) {
            binary.cubin.assign(span_of(cubin).begin(), span_of(cubin).end());
          });
  table<OpData>(module, "OpData")
      .def_rw("name", &OpData::name)
      .def_rw("symbols", &OpData::symbols)
      .def_rw("exprs", &OpData::exprs)
      .def_rw("inputs", &OpData::inputs)
      .def_rw("outputs", &OpData::outputs)
      .def_rw("held", &OpData::held)
      .def_rw("weights_file", &OpData::weights_file)
      .def_rw("weights_checksum", &OpData::weights_checksum)
      .def_rw("variants", &OpData::variants)
      .def_rw("archs", &OpData::archs)
      .def_rw("binaries", &OpData::binaries)
      .def_rw("metadata", &OpData::metadata);
  nb::class_<Op>(module, "Op")
      .def_static("parse", [](const nb::bytes& bytes) { return Op::parse(span_of(bytes)); })
      .def_static("load", [](const nb::bytes& path) { return load_op(path.c_str()); })
      .def_static("build", &Op::build)
      .def("serialize", [](const Op& op) { return bytes_of(op.serialize()); })
      .def_prop_ro("held", [](const Op& op) { return op.data().held; })
      .def_prop_ro("weights_file", [](const Op& op) { return op.data().weights_file; })
      .def_prop_ro("weights_checksum", [](const Op& op) { return op.data().weights_checksum; })
      .def("is_random", [](const Op& op) { return is_random(op.data()); })
      .def(
          "libraries",
          [](const Op& op) {
            return std::vector<std::string>(has_products(op.data()) ? 1 : 0, kCublasLt);
          },
          "The libraries that the op opens, besides the CUDA driver.")
      .def("listing", [](const Op& op) { return listing(op.data()); })
      .def("text",
           [](const Op& op, uint32_t expr) {
             if (expr >= op.data().exprs.size()) throw nb::index_error();
             return expr_text(op.data(), expr);
           })
      .def("data", [](const Op& op) { return OpData(op.data()); }, "A copy of the op's tables.");
}

}  // namespace

void bind_format(nb::module_& module) {
  enumeration(module, "ExprKind", fb::EnumValuesExprKind(), fb::EnumNameExprKind);
  enumeration(module, "SymbolKind", fb::EnumValuesSymbolKind(), fb::EnumNameSymbolKind);
  enumeration(module, "Access", fb::EnumValuesAccess(), fb::EnumNameAccess);
  enumeration(module, "ParamKind", fb::EnumValuesParamKind(), fb::EnumNameParamKind);
  enumeration(module, "MatrixRole", fb::EnumValuesMatrixRole(), fb::EnumNameMatrixRole);
  enumeration(module, "StepKind", fb::EnumValuesStepKind(), fb::EnumNameStepKind);
  bind_signature(module);
  bind_steps(module);
  bind_op(module);
  module.attr("format_version") = kFormatVersion;
  module.def("dtype_name", dtype_name);
  module.def("digest", [](const nb::bytes& bytes) { return Digest::of(span_of(bytes)).hex(); });
  module.def("param_bytes", [](const nb::bytes& cubin, const std::string& entry) {
    return read_kernel_table(span_of(cubin), entry).param_bytes;
  });
}

}  // namespace kernship::core
