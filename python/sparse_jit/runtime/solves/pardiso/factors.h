// PARDISO's factorisations. PARDISO does not expose its factors.
#pragma once

#include <memory>

#include "../analysis.h"
#include "../decomposition.h"

namespace sparse_jit {

template <typename Scalar>
class PardisoFactors : public Decomposition<Scalar> {
  using Base = Decomposition<Scalar>;
  using typename Base::Dense, typename Base::Sparse;

 public:
  // Returns null if the factorisation fails for any reason.
  static std::unique_ptr<Base> Of(const Sparse& matrix, const Analysis& analysis, Symmetry symmetry) {
    if (analysis.is_nearly_triangular) return nullptr;
    auto made = std::make_unique<PardisoFactors>();
    made->handle_ = analysis.PardisoFor(matrix, symmetry);
    made->values_ = made->handle_->ValuesOf(matrix);
    made->is_conjugated_ = Eigen::NumTraits<Scalar>::IsComplex && symmetry >= Symmetry::kHermitian;
    Pardiso::Factored factored = made->handle_->Factor(made->values_.data());
    if ((made->slot_ = factored.slot) < 0) return nullptr;
    made->entries = factored.entries, made->is_perturbed = factored.is_perturbed;
    return made;
  }

  ~PardisoFactors() override {
    if (slot_ >= 0) handle_->Release(slot_);
  }

  Dense Substituted(const Dense& right, bool transposed) const override {
    if (is_conjugated_ && !transposed) return Substituted(right.conjugate(), true).conjugate();
    Dense solution(right.rows(), right.cols());
    if (!handle_->Solve(slot_, values_.data(), right.data(), solution.data(), right.cols(), !transposed))
      solution.setConstant(NAN);
    return solution;
  }

 private:
  std::shared_ptr<Pardiso> handle_;
  std::vector<Scalar> values_;
  int slot_ = -1;
  bool is_conjugated_ = false;  // The handle has the transpose of a Hermitian matrix.
};

}  // namespace sparse_jit
