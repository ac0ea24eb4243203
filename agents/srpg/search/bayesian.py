"""Step 2 by safe Bayesian optimisation over the candidates that step 1 supplies."""

import dataclasses

import numpy as np

from rlenvs._support.types import Array
from rlenvs.agents.srpg.candidates import Candidate, CandidateBatch
from rlenvs.agents.srpg.history import Proposal
from rlenvs.agents.srpg.search.acquisition import Acquisition, compute_locations
from rlenvs.agents.srpg.search.constants import ACQUISITION, GP, OUTLIERS
from rlenvs.agents.srpg.search.evidence import SearchEvidence

MAX_BATCH_SIZE = 1000
MAX_CONTENDERS = 100
"""Played policies that compete for a decision: the latest half, and the half with the highest rewards."""


class BayesianSearch(SearchEvidence):
    """Chooses trials and the recommendation."""

    max_batch_size = MAX_BATCH_SIZE

    def list_contenders(self, best: Candidate | None) -> list[Candidate]:
        """Return the distinct playable policies among the baseline, the trials observed and `best`."""
        trials = [entry for entry in self._history.observations if entry.proposal]
        n_recent = MAX_CONTENDERS // 2
        trials = sorted(trials[:-n_recent], key=lambda entry: -(entry.reward or 0))[:n_recent] + trials[-n_recent:]
        candidates = [self._solver.baseline, *(entry.proposal.candidate for entry in trials if entry.proposal), best]
        playable = [candidate for candidate in candidates if candidate and candidate.parameters is not None]
        return list({self._solver.get_key(candidate): candidate for candidate in playable}.values())

    def propose_trial(self, best: Candidate | None) -> Proposal:
        """Return the next trial, given the recommended candidate. The first is the baseline."""
        solver = self._solver
        solver.initialise_candidates()
        solver.survey_polytope()
        if solver.baseline and not any(map(solver.is_baseline, self._history.requested)):
            return Proposal.from_candidate(solver.baseline)
        if self._model and not self._history.played:  # its scale may be that of the logs
            self.invalidate_model()
        requested = [candidate for candidate in self._history.requested if not solver.is_baseline(candidate)]
        if self.settings.initial_target is not None and not requested:
            target = np.array(self.settings.initial_target)
            return Proposal(target, solver.solve_target(target))
        contenders = self.list_contenders(best)
        if not self.is_model_informative:
            return self._propose_design_trial(contenders, best, ACQUISITION.design_spacing)
        if extreme := self._find_unconfirmed_extreme(contenders):
            return Proposal.from_candidate(extreme)

        acquisition = self.create_acquisition("trial")
        incumbent = solver.describe_candidates([best] if best else solver.get_candidates())
        optimism = self.settings.optimism / (2 if solver.is_episodic or solver.baseline else 1)
        reward = float(acquisition.compute_forecast(incumbent)[0].reward.max())
        if acquisition.baseline and best:
            min_reward = self._compute_min_reward(acquisition, best)
            acquisition = dataclasses.replace(acquisition, baseline=incumbent, min_reward=min_reward)
        acquisition = dataclasses.replace(acquisition, optimism=optimism, incumbent_reward=reward)
        proposal = self._maximise_acquisition(acquisition, contenders)
        std = np.hypot(
            acquisition.compute_forecast(solver.describe_candidates([proposal.candidate]))[0].std[0],
            self.model.utility.noise_std,
        )
        resolution = ACQUISITION.min_information * acquisition.reward_range * (10 if solver.is_episodic else 1)
        if std < resolution and solver.baseline is None and self.formula is None:
            return self._propose_design_trial(contenders, best, np.inf)
        return proposal

    def _find_unconfirmed_extreme(self, contenders: list[Candidate]) -> Candidate | None:
        """Return a policy whose only reward is far above all the others. Only a repeat tells a peak from a typo."""
        rewards = np.sort(self.model.inlier_rewards)
        if len(rewards) < GP.min_observations:
            return None
        if not 0 < OUTLIERS.gap_ratio * np.ptp(rewards[:-1]) < rewards[-1] - rewards[-2]:
            return None
        candidate = self._history.observations[int(np.argmax(self.model.rewards == rewards[-1]))].candidate
        if candidate is None or candidate not in contenders or self._is_rejected([candidate])[0]:
            return None
        keys = [self._solver.get_key(entry) for entry in self._history.requested]
        return candidate if keys.count(self._solver.get_key(candidate)) == 1 else None

    def _compute_min_reward(self, acquisition: Acquisition, best: Candidate) -> float:
        """Return the reward that a trial may risk, after conservative bandits (Wu et al., 2016).

        A trial may lose against the baseline what the earlier ones have gained on average. Each trial of `best` adds to
        that allowance, so that the search does not repeat one policy indefinitely.
        """
        assert acquisition.baseline is not None
        forecast = self.model.predict(acquisition.baseline, acquisition.is_episodic)
        gains = self.model.rewards[self.model.is_trial] - forecast.reward[0]
        mean_gain = max(gains.sum(), 0) / max(len(gains), 1)
        return forecast.reward[0] - mean_gain - ACQUISITION.pessimism * forecast.noise_std[0] * self.count_trials(best)

    def propose_known_trial(self, target: Array | None, best: Candidate | None) -> Proposal:
        """Return a trial that needs no simulation: the nearest to `target`, or else the best design trial."""
        solver = self._solver
        if not solver.candidates or (solver.initial_policy is not None and solver.baseline is None):
            raise ValueError("steps ran out before the first batch of simulation was complete; allow more")
        known = list(filter(solver.is_playable, [*self.list_contenders(best), *solver.get_candidates()]))
        if target is not None:
            nearest = min(known, key=lambda candidate: np.linalg.norm((candidate.frequencies - target) / solver.span))
            return Proposal(target, nearest)
        if solver.baseline and not any(map(solver.is_baseline, self._history.requested)):
            return Proposal.from_candidate(solver.baseline)
        return Proposal.from_candidate(known[self._score_candidates(self.create_acquisition("design"), known).argmax()])

    def _propose_design_trial(self, contenders: list[Candidate], best: Candidate | None, spacing: float) -> Proposal:
        """Return a trial at `spacing` from the others: near the best so far if there is a baseline, else central."""
        solver = self._solver
        acquisition = self.create_acquisition("design")
        central = solver.describe_candidates([best or solver.baseline]) if solver.baseline else solver.get_landmarks()
        assert central is not None
        centre = compute_locations(acquisition.scale, self.limits, central.means, central.features).mean(0)
        spacing = np.inf if solver.is_episodic else spacing
        return self._maximise_acquisition(
            dataclasses.replace(acquisition, design_centre=centre, design_spacing=spacing), contenders
        )

    def _maximise_acquisition(self, acquisition: Acquisition, contenders: list[Candidate]) -> Proposal:
        """Return the best of the known candidates and of those that step 1 supplies for this objective."""
        solver = self._solver
        known = [candidate for candidate in (*contenders, *solver.get_candidates()) if solver.is_playable(candidate)]
        scores = self._score_candidates(acquisition, known)
        proposals = [Proposal.from_candidate(candidate) for candidate in known]
        if new := solver.propose_candidates(acquisition, known[int(scores.argmax())], float(scores.max())):
            proposals += new
            scores = np.append(scores, self._score_candidates(acquisition, [entry.candidate for entry in new]))
        return proposals[int(scores.argmax())]

    def _score_candidates(self, acquisition: Acquisition, candidates: list[Candidate]) -> Array:
        """Return the scores, with rejected policies ranked last."""
        scores = acquisition.compute_scores(self._solver.describe_candidates(candidates))
        return scores - 1e6 * self._is_rejected(candidates)

    def recommend_candidate(self, best: Candidate | None, simulate: bool) -> Candidate | None:
        """Return the policy to deploy, given the previous one. Without `simulate`, step 1 supplies no new candidate."""
        solver = self._solver
        if not self._history.observations:
            return None
        if simulate:
            self._update_model()
        contenders = self.list_contenders(best)
        if not contenders and not simulate:
            return None
        if not self.is_model_informative:
            return self._select_highest_reward(contenders)
        acquisition = self.create_acquisition("recommendation")
        acquisition = dataclasses.replace(acquisition, incumbent_reward=float(np.median(self.model.inlier_rewards)))
        if solver.baseline and (verified := self._select_verified_candidate(acquisition, contenders)):
            return verified
        if not simulate:
            return contenders[int(self._score_candidates(acquisition, contenders).argmax())]
        choice = self._maximise_acquisition(acquisition, contenders).candidate
        latest = self._history.observations[-1].candidate
        if best and latest and solver.get_key(best) == solver.get_key(latest):  # a trial that was meant to confirm it
            gain = np.diff(self._score_candidates(acquisition, [best, choice]))[0]
            if gain < ACQUISITION.min_information:
                return best
        if self.model.is_trial.any() and not np.isnan(self.model.reported[:, :-1]).all():
            refined = solver.reduce_variance(choice, self._compute_episode_utility)
            gain = np.diff(self._score_candidates(acquisition, [choice, refined]))[0]
            return refined if gain > 0 else choice
        return choice

    def _update_model(self) -> None:
        """Calibrate the simulator to the trials, and fit the surrogate."""
        solver = self._solver
        if self.is_model_informative:
            solver.survey_polytope()
        solver.calibrate_model([entry for entry in self._history.observations if entry.proposal])
        self.invalidate_model()
        self.state.next_starts = self.model.settings

    def _compute_episode_utility(self, candidate: Candidate, outcomes: Array) -> Array:
        """Return the utility of simulated `outcomes` [row, stimulus + 1], under the discrepancy of `candidate`."""
        batch = self._solver.describe_candidates([candidate])
        shift = self.model.discrepancy.predict(batch).means - batch.means
        return self.model.utility.predict_mean(outcomes + shift, batch.features.repeat(len(outcomes), 0))

    def _select_verified_candidate(self, acquisition: Acquisition, contenders: list[Candidate]) -> Candidate | None:
        """Return the best played policy that is probably feasible and probably better than the baseline.

        Without one, return the baseline, unless that is rejected.
        """
        solver = self._solver
        played = set(map(solver.get_key, self._history.played))
        candidates = [candidate for candidate in contenders if solver.get_key(candidate) in played]
        fallback = solver.baseline if acquisition.baseline else None
        if not candidates:
            return fallback
        batch = solver.describe_candidates(candidates)
        is_eligible = (acquisition.compute_violations(batch) == 0) & ~self._is_rejected(candidates)
        if fallback:
            forecast, gain = acquisition.compute_forecast(batch)
            is_eligible &= gain > ACQUISITION.pessimism * forecast.difference_std
        scores = self._score_candidates(acquisition, candidates)
        if is_eligible.any():
            return candidates[int(np.where(is_eligible, scores, -np.inf).argmax())]
        if fallback is None and not self._is_rejected(candidates).all():
            return candidates[int(scores.argmax())]
        return fallback

    def _select_highest_reward(self, contenders: list[Candidate]) -> Candidate | None:
        """Before the surrogate is informative: the baseline, or else the highest reward, rejected policies last."""
        solver = self._solver
        if solver.baseline and not self._is_rejected([solver.baseline])[0]:
            return solver.baseline
        rewards = {
            solver.get_key(entry.proposal.candidate): entry.reward or 0.0
            for entry in self._history.observations
            if entry.proposal
        }
        if not rewards:
            return None
        if self._is_rejected(contenders).all():
            candidates = [*contenders, *solver.get_candidates()] if self._history.failed else contenders
            return candidates[
                int(self._score_candidates(self.create_acquisition("recommendation"), candidates).argmax())
            ]
        allowed = [entry for entry, bad in zip(contenders, self._is_rejected(contenders), strict=True) if not bad]
        return max(allowed, key=lambda candidate: rewards.get(solver.get_key(candidate), -np.inf))

    def compute_expected_gain(self, best: Candidate) -> float:
        """Return the knowledge gradient (Frazier et al., 2008) of the most informative comparison with `best`."""
        from scipy.special import ndtr

        alternatives = self._solver.describe_candidates([best, *self._solver.get_candidates()])
        batch: CandidateBatch = alternatives.concatenate(self._solver.sample_alternatives(best))
        forecast = self.model.predict(batch, self._solver.is_episodic)
        is_admissible = self.create_acquisition("trial").compute_violations(batch) == 0
        std = forecast.difference_std**2 / (np.hypot(forecast.difference_std, forecast.noise_std) + 1e-300)
        z_scores = -np.abs(forecast.reward - forecast.reward[0]).clip(0, 40 * std) / (std + 1e-300)
        densities = np.exp(-(z_scores**2) / 2) / np.sqrt(2 * np.pi)
        return float((is_admissible * std * (z_scores * ndtr(z_scores) + densities)).max().clip(0))
