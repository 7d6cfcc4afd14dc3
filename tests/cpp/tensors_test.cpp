#include "emulated.hpp"

namespace kernship::core {
namespace {

class Tensors : public Emulated {
 public:
  void add_input(Access access, uint32_t storage, int32_t same_as = -1) {
    op.inputs.push_back({{}, "y", kDLFloat, 32, {kN}, {kOne}, access, storage, same_as});
  }
  void add_output() { op.outputs.push_back({{}, "out", kDLFloat, 32, {kN}, {kOne}}); }
};

TEST_F(Tensors, AWrongRankCountOrSharedSizeIsRefused) {
  add_input(Access::Read, 1);
  Context context = prepare();
  const DLTensor x = tensor(0, {4});
  EXPECT_TRUE(refused(context, "y must have rank 1", {x, tensor(64, {4, 1})}));
  EXPECT_TRUE(refused(context, "got rank 0", {tensor(0, {}), x}));
  EXPECT_TRUE(refused(context, "y must have shape", {x, tensor(64, {5})}));
  EXPECT_TRUE(refused(context, "expected 2 tensors", {x}));
  DLTensor shapeless = x;
  shapeless.shape = nullptr;
  EXPECT_TRUE(refused(context, "x has no shape", {shapeless, x}));
}

TEST_F(Tensors, AnOutputMustMatchItsDeclaration) {
  add_output();
  op.variants[0].steps = {launch_step({kernel(op, {pointer(1)})})};
  Context context = prepare();
  const DLTensor x = tensor(0, {4});
  const DLTensor good = tensor(64, {4});
  run(context, {x}, {good});
  EXPECT_EQ(issued.at(0).words.at(0), address(64));
  EXPECT_TRUE(refused(context, "expected 1 outputs", {x}));
  EXPECT_TRUE(refused(context, "out must have shape", {x}, {tensor(64, {3})}));
  EXPECT_TRUE(refused(context, "out must have rank", {x}, {tensor(64, {2, 2})}));
  EXPECT_TRUE(refused(context, "out must have strides", {x}, {tensor(64, {4}, {2})}));
  EXPECT_TRUE(refused(context, "out is not aligned", {x}, {tensor(66, {4})}));
  DLTensor bad = good;
  bad.dtype.code = kDLInt;
  EXPECT_TRUE(refused(context, "out must have dtype float32, got int32", {x}, {bad}));
  bad = tensor(0, {4});
  bad.data = nullptr;
  EXPECT_TRUE(refused(context, "out has no data", {x}, {bad}));
}

TEST_F(Tensors, WideAndPackedElementsHaveTheirOwnSizeAndAlignment) {
  op.inputs = {{{}, "x", kDLComplex, 128, {kN}, {kOne}},
               {{}, "y", kDLFloat4_e2m1fn, 8, {kN}, {kOne}}};
  Context context = prepare();
  const auto typed = [&](size_t offset, DLDataType dtype) {
    DLTensor made = tensor(offset, {3});
    made.dtype = dtype;
    return made;
  };
  const DLTensor x = typed(16, {kDLComplex, 128, 1});
  const DLTensor y = typed(101, {kDLFloat4_e2m1fn, 4, 2});
  run(context, {x, y});
  EXPECT_EQ(context.binding().extent(0), 48);
  EXPECT_EQ(context.binding().extent(1), 3);
  EXPECT_TRUE(refused(context, "x is not aligned", {typed(8, x.dtype), y}));
  EXPECT_TRUE(refused(context, "complex128, got complex64", {typed(0, {kDLComplex, 64, 1}), y}));
  EXPECT_TRUE(refused(context, "y must have dtype", {x, typed(101, {kDLFloat4_e2m1fn, 4, 1})}));
}

TEST_F(Tensors, AViewIsDescribedWithinItsInputAndIgnoredByARun) {
  op.outputs = {
      {{}, "view", kDLFloat, 32, {constant(op, 2)}, {constant(op, 2)}, 0, constant(op, 4)}};
  Context context = prepare();
  run(context, {tensor(0, {4})}, {tensor(1, {})});
  EXPECT_EQ(issued.size(), 1);
  const ks_layout layout = context.binding().output_layout(0);
  EXPECT_EQ(layout.input, 0);
  EXPECT_EQ(layout.byte_offset, 4);
  EXPECT_EQ(layout.strides[0], 2);
  EXPECT_EQ(layout.bytes, 0);
  const std::array shorter{tensor(0, {3})};
  context.bind({shorter, {}});
  EXPECT_TRUE(refuses([&] { return context.binding().output_layout(0); }, "reaches outside x"));
}

TEST_F(Tensors, InputsMayOverlapOnlyIfUnwrittenOrOfOneStorage) {
  const auto overlapping = [&](Access access, uint32_t storage) {
    op = small_op();
    add_input(access, storage);
    Context context = prepare();
    run(context, {tensor(0, {4}), tensor(12, {4})});
  };
  overlapping(Access::Read, 1);
  overlapping(Access::Write, 0);
  EXPECT_TRUE(refuses([&] { overlapping(Access::Write, 1); }, "x and y overlap"));
  EXPECT_EQ(issued.size(), 2);
}

TEST_F(Tensors, AnOutputMayTouchButNotOverlapAnInputOrTheWorkspace) {
  add_output();
  op.variants[0].temporaries = {kOne};
  Context context = prepare();
  const DLTensor x = tensor(64, {4});
  for (const size_t at : {52, 64, 76}) {
    EXPECT_TRUE(refused(context, "x and out overlap", {x}, {tensor(at, {4})})) << at;
  }
  for (const size_t at : {workspace - 12, workspace + 252}) {
    EXPECT_TRUE(refused(context, "out overlaps the workspace", {x}, {tensor(at, {4})})) << at;
  }
  for (const size_t at : {size_t{48}, size_t{80}, workspace - 16, workspace + 256}) {
    run(context, {x}, {tensor(at, {4})});
  }
  EXPECT_EQ(issued.size(), 4);
}

TEST_F(Tensors, InputsThatWereOneTensorMustStayOne) {
  add_input(Access::Write, 0, 0);
  Context context = prepare();
  DLTensor same = tensor(0, {4});
  same.data = &memory[64];
  run(context, {tensor(64, {4}), same});
  EXPECT_EQ(issued.size(), 1);
  EXPECT_TRUE(refused(context, "were one tensor", {tensor(68, {4}), same}));
}

TEST_F(Tensors, AnInputReadOnlyForItsShapeNeedsNoData) {
  add_input(Access::ShapeOnly, 1);
  Context context = prepare();
  DLTensor absent = tensor(0, {4});
  absent.data = nullptr;
  run(context, {tensor(0, {4}), absent});
  EXPECT_EQ(issued.size(), 1);
  EXPECT_TRUE(refused(context, "x has no data", {absent, absent}));
}

}  // namespace
}  // namespace kernship::core
