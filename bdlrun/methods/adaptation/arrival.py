"""Old names, until Gibbs and the pilot chains use `methods.warm_start`."""

from bdlrun.methods import warm_start

ArrivingMethod, Climb = warm_start.WarmStartedMethod, warm_start.WarmStartState
share_of_warmup, mode_is_near_the_bulk = warm_start.part_of_warmup, warm_start.mode_is_typical


class Climber(warm_start.WarmStart):
    def is_due(self, climb: warm_start.WarmStartState) -> bool:
        return not self.is_done(climb)
