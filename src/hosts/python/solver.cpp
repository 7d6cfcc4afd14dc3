#include "op/solver.hpp"

#include "hosts/python/bindings.hpp"

namespace kernship::core {

void bind_solver(nb::module_& module) {
  using Number = std::variant<int64_t, double>;
  nb::enum_<Verdict>(module, "Verdict")
      .value("Found", Verdict::Found)
      .value("Impossible", Verdict::Impossible)
      .value("Undecided", Verdict::Undecided);
  nb::class_<ExprPool>(module, "ExprPool")
      .def(nb::init<>())
      .def("add_symbol", &ExprPool::add_symbol)
      .def("add", &ExprPool::add)
      .def("expr", [](const ExprPool& pool, uint32_t index) { return pool.exprs().at(index); })
      .def("exprs", [](const ExprPool& pool) { return pool.exprs(); })
      .def("symbols", [](const ExprPool& pool) { return pool.symbols(); })
      .def("is_float", [](const ExprPool& pool, uint32_t i) { return pool.type(i) == Type::Float; })
      .def("text",
           [](const ExprPool& pool, uint32_t root) {
             const ExprPool needed = pool.slice(root);
             return expr_text(needed.exprs(), needed.symbols(), needed.exprs().size() - 1);
           })
      .def("value",
           [](const ExprPool& pool, uint32_t root,
              const std::vector<int64_t>& symbols) -> std::optional<Number> {
             const Value value = pool.value(root, symbols);
             if (!value.valid) return std::nullopt;
             return pool.type(root) == Type::Float ? Number(value.real()) : Number(value.bits);
           })
      .def("solve", [](const ExprPool& pool, uint32_t condition, int64_t budget) {
        Solution solution = solve(pool, condition, budget);
        return std::pair(solution.verdict, std::move(solution.point));
      });
}

}  // namespace kernship::core
