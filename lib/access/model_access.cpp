#include "access/model_access.hpp"

namespace drawbar::access {

ModelAccess::ModelAccess(const engine::StepSettings& settings, engine::Stepper& stepper)
    : stepper_(&stepper),
      marks_(stepper.model()),
      weights_(std::make_shared<Weights>(settings, stepper, marks_)),
      gradients_(std::make_shared<Gradients>(settings, stepper, marks_)),
      slots_(std::make_shared<Slots>(settings, stepper, marks_)) {
  engine::Parameters& parameters = stepper.model().parameters();
  for (size_t index = 0; index < parameters.size_with_frozen(); ++index) parameters[index].set_lender(weights_, index);

  stepper.model().units().set_watcher({
      .end_loans =
          [this] {
            weights_->end_loans();
            gradients_->end_loans();
            slots_->end_loans();
          },
      .opened = [this](size_t unit, engine::Units::Use use) { weights_->edits().opened(unit, use); },
      .closing =
          [this](size_t unit, engine::Units::Use use) {
            if (!weights_->is_lent(unit)) weights_->edits().closing(unit, use);
          },
  });
  stepper.backward().set_hooks({
      .before =
          [this] {
            stepper_->refuse_if_half_updated();
            if (weights_->has_evaluation_weights())
              throw Error("backward was called while the model has its evaluation weights; switch them off first");
            gradients_->collect(false);
          },
      .make_way = [this] { gradients_->is_showing() ? gradients_->collect(true) : void(); },
      .after = [this] { gradients_->show(); },
  });
  stepper.set_hooks({
      .before_step =
          [this](bool ends_step) {
            gradients_->collect(true);
            gradients_->expire();
            stepper_->model().units().close_all();
            if (ends_step) weights_->take_replaced();
          },
      .before_wait = [this] { weights_->edits().before_wait(); },
      .before_update =
          [this] {
            weights_->edits().after_wait();
            marks_.check(static_cast<uint64_t>(stepper_->backward().discarded_after()));
          },
      .after_update = [this] { weights_->edits().remember(false); },
  });
}

void ModelAccess::discard_gradients() {
  gradients_->expire();
  stepper_->backward().discard();
  marks_.clear(Marks::Of::gradient);
}

}  // namespace drawbar::access
