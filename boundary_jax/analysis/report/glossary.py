"""The page defines its terms in these words."""

from typing import NamedTuple


class Metric(NamedTuple):
    title: str
    definition: str


SPLITS = {"test": "test", "validation": "eval", "train": "train"}  # Each maps to its kind of rollout file.
METRICS = {
    "em": Metric("EM", "Exact match is the share of questions whose answer has the words of a gold answer."),
    "f1": Metric("F1", "F1 is the word overlap between the answer and its closest gold answer."),
    "precision": Metric(
        "Precision", "Precision is the share of given answers that are right. Abstentions are left out."
    ),
    "idk_rate": Metric("IDK rate", 'The IDK rate is the share of rollouts that abstain, by saying "I don\'t know".'),
    "reliability": Metric(
        "Reliability",
        "Reliability is BAPO's (1 - IDK rate) · precision + IDK rate · EM. It rises when the agent abstains where it "
        "would have been wrong.",
    ),
    "tool_calls": Metric("Searches", "This score is the mean number of searches for a question."),
    "well_formed": Metric("Well formed", "This score is the share of rollouts that follow the tag protocol."),
}
TERMS = {
    "Rollout": "A rollout is one attempt at a question: thoughts, searches with their results, and an answer.",
    "Group": "A group is all of one run's rollouts on one question at one step.",
    "Split": "Training questions are sampled and learned from. Validation questions are held out, and answered "
    "greedily as training goes on. Test questions are answered by a sweep or by the eval command.",
    "Probe": "A probe is a set of rollouts that may not search. It shows whether the model knows the answer by itself.",
    "Greedy": "A greedy rollout takes the likeliest token each time, as a deployed agent does. In training it stays "
    "out of the RL loss.",
    "Target": "A target is a rollout that the policy is trained to imitate, with a supervised loss.",
    "Advantage": "An advantage says how much better a rollout's reward was than its group's. The policy gradient "
    "follows it.",
    "Correctness": "Correctness is the method's reward for a rollout before any bonus or penalty.",
    "Stage 2": "BAPO, SAAS and joint change their rewards once, at a validation plateau or after switch_step. SAAS's "
    "search penalty applies only from then on.",
    "Frozen model": "Some baselines learn from rollouts that another model sampled once, before training.",
    "Draft": "A counterfactual agent drafts an answer after each thought, and then answers, abstains or searches.",
    "Confidence": "Confidence is the agent's estimate of the chance that its draft is right.",
    "Expected and earned": "A branch's expected value is the critic's estimate. In training the branch is also played "
    "out, and earns a value from there on: 1 for a right answer, -wrong_cost for a wrong one and 0 for abstaining. A "
    "search earns what the best branch after it did, less search_cost.",
    "ECE": "The expected calibration error is the mean gap between confidence and accuracy, over ten bins of "
    "confidence. Lower is better.",
    "Coverage and risk": "If the agent gave only the drafts above some confidence, coverage would be the share of "
    "questions that it answers, and risk the share of those answers that are wrong.",
    "AURC": "The area under the risk-coverage curve is the mean risk over all coverages. Lower is better.",
}
LABELS = {
    "solved": "At least one rollout with search was right.",
    "unsolved": "No rollout with search was right.",
    "no_search": "The probe was right often enough, so the question needs no search.",
    "need_search": "The probe was never or too seldom right, and a rollout with search was right.",
    "undetermined": "The rollouts do not settle whether the question needs a search.",
    "tool_dependent": "A rollout with search was right, and none in the probe.",
    "efficiency": "Rollouts were right both with search and in the probe.",
    "hallucination": "A rollout in the probe was right, and none with search.",
    "both_wrong": "No rollout was right, with search or in the probe.",
    "answer": "At the first decision of the group's first rollout, answering earned most.",
    "search": "At the first decision of the group's first rollout, searching earned most.",
    "abstain": "At the first decision of the group's first rollout, abstaining earned most.",
}
