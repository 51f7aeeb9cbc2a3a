"""The reference's entry for each built-in policy, and for each part of an evaluation that gives metrics."""

from cbmcore.config.about import BRANSON, KOH, MATRYOSHKA, MINIMAL, About

_SHIN = "Shin et al. (2023), A Closer Look at the Intervention Procedure of Concept Bottleneck Models"
_IMPURITY = "Espinosa Zarlenga et al. (2023), Towards Robust Metrics for Concept Representation Evaluation"
_PARISINI = "Parisini et al. (2025), Leakage and Interpretability in Concept-Based Models"
_ONCE = " It is computed once, before any correction."

OF_POLICIES = {
    "prefix": About(
        """The model's own order of concepts, the same for every sample. It gives two curves: one through the full head,
        and one through the matched head, which is the smallest that reads all the corrected concepts.""",
        r"s_j = -j",
        MATRYOSHKA,
    ),
    "random": About("A new order for each sample, averaged over `eval.repeats`.", r"s_j \sim U(0, 1)", KOH),
    "confidence": About(
        "The least confident concept first. Continuous concepts come last." + _ONCE, r"s_j = -\max_v p_j(v)", _SHIN
    ),
    "oracle": About(
        """It knows the label, takes whichever correction helps most, and stops once the class is right. It is greedy,
        so it is an upper bound in practice and not in proof. It is slow for `ecbm`, `arcbm` and `scbm`.""",
        r"s_j = q^{j=c_j}(y)",
    ),
    "coop": About(
        """The concept that is most uncertain and most important to the predicted class, less its cost. It is asked
        again after each correction. β and γ are chosen by the validation accuracy after 1, 5, 25 and 50% of the
        corrections.""",
        r"s_j = H(p_j) + \beta \left| E_v[q^{j=v}(\hat y)] - q(\hat y) \right| - \gamma \, \mathrm{cost}_j",
        "Chauhan et al. (2023), Interactive Concept Bottleneck Models",
        "With costs, those shares are of the total cost, and γ is relative to the mean cost and to 1 + β.",
    ),
    "ectp": About("The expected change in the prediction." + _ONCE, r"s_j = E_v[\mathrm{KL}(q^{j=v} \| q)]", _SHIN),
    "eudtp": About("The expected fall in its entropy." + _ONCE, r"s_j = H(q) - E_v[H(q^{j=v})]", _SHIN),
    "cctp": About(
        "The concept's contribution to the prediction. It needs a head that is linear in the concepts." + _ONCE,
        r"s_j = p_j \sum_y |W_{yj}|",
        _SHIN,
        "A categorical concept has the sum over its categories.",
    ),
    "validation": About(
        "One order for all samples, by how much each concept helps on validation. A group takes its best score.",
        r"s_j = \text{validation accuracy with only } j \text{ corrected}",
        "Espinosa Zarlenga et al. (2023), Learning to Receive Help: Intervention-Aware Concept Embedding Models",
    ),
    "information": About(
        """The concept or group with the largest expected information gain about the class, divided by its cost if costs
        are given. It is asked again after each answer. r is the chance that the expert gives each answer in each class,
        which `evidence` has in closed form. That model always gets this curve. A group with over 256 joint answers is
        cut into blocks, whose gains are added. The model takes the answer as a near fact.""",
        r"s_j = H\left(\sum_y q(y) \, r_j(\cdot \mid y)\right) - \sum_y q(y) \, H(r_j(\cdot \mid y))",
        BRANSON,
    ),
    "interview": About(
        """It asks by information gain, and weighs each answer by how people have been seen to answer. An answer acts on
        the class directly and not through the model's head, so it works for every classifier. R is the answer model,
        which is fitted on train. The calibration of p, and τ and δ, are fitted on validation or have cautious
        defaults. [The recipe](../recipes/people.md) says where each comes from.""",
        r"\ln q(y) = \ln p(y \mid x) + \frac{\tau}{1 + \delta (k - 1)} \sum_j \ln R_j(a_j \mid y) + \text{const}",
        BRANSON,
        """The weight falls with the number k of answers, since one person's errors come together. After 128 questions,
        the rest keep the order that they have then.""",
    ),
    "counted": About(
        """The control for `information`. It is `interview` for a perfect expert: R is a table of each class's concepts,
        counted from the training labels, and τ and δ are fitted to the validation labels. With `probe`, it shows what
        such an expert's answers are worth without any concept predictor. That model always gets this curve.""",
        r"R_j(v \mid y) \propto \tfrac{1}{2} + \#\{i : y_i = y, \; c_{ij} = v\}",
        BRANSON,
    ),
    "counted_random": About(
        "The control for `random`. It weighs answers as `counted` does, and asks in the order of `random`.",
        r"s_j \sim U(0, 1)",
    ),
    "learned": About(
        "The policy network ψ that `intcem` is trained with. Your own model can offer one as `learned_scores`.",
        r"s = \psi(\text{embeddings}, \text{corrected so far})",
        "Espinosa Zarlenga et al. (2023), Learning to Receive Help: Intervention-Aware Concept Embedding Models",
    ),
}
OF_REALIGNMENT = About(
    """After each correction, a small network updates the probabilities of the other concepts. The policy and the head
    both read its output. It is trained on the training split, along the policy's order, and stopped on validation.""",
    r"p' = \sigma(\mathrm{logit}(p) + \mathrm{MLP}(p \text{ with the corrections written in}))",
    "Singhi et al. (2024), Improving Intervention Efficacy via Concept Realignment in Concept Bottleneck Models",
    """The network starts as the identity, so it does no harm where there is nothing to learn. The policy's order is
    simulated once, where the authors simulate it again in every training step. Its size isn't searched.""",
)

OF_PARTS = {
    "levels": About(
        """Every run gets these, for each level. `corrected_accuracy` has that level's concepts corrected and uses its
        own head; the `_full` forms use the full head. A continuous target has `r2` and `rmse` in place of accuracy.
        `score` is the default objective, since accuracy alone can't tell whether a model is any use for
        corrections.""",
        r"\mathrm{score} = \mathrm{mean}_d \frac{\mathrm{accuracy}_d + \text{corrected accuracy}_d}{2}",
    ),
    "full_score": About(
        "The same through the full head alone, so that it means the same for flat and nested models.",
        r"\text{full score} = \frac{\mathrm{accuracy}_K + \text{corrected accuracy}_K}{2}",
    ),
    "area_score": About(
        """The benchmark's objective. It rewards a model for being right without help, and for gaining from any number
        of corrections. For a model that can't be corrected, it is the accuracy. It can't prune a search.""",
        r"\text{area score} = \frac{\mathrm{accuracy}_K + \text{area under random corrections of groups}}{2}",
    ),
    "correction_score": About(
        """The objective for a search over nested models. `score` also rewards the uncorrected accuracy of small heads,
        which a model raises by hiding the class in its first codes. This one doesn't. For a flat model they are
        equal.""",
        r"\text{correction score} = \frac{\mathrm{accuracy}_K + \mathrm{mean}_d \, \text{corrected accuracy}_d}{2}",
    ),
    "balanced_score": About(
        """`correction_score` with balanced accuracy in the place of accuracy. It is the default objective where the
        commonest class has at least three times the training samples of the rarest. `full_balanced_score` is the same
        through the full head alone.""",
        r"\text{balanced score} = \frac{\text{balanced}_K + \mathrm{mean}_d \, \text{corrected balanced}_d}{2}",
    ),
    "operating_point": About(
        """Every replicate with two classes gets these. The class that matters is `data.positive`. A sample is flagged
        if its calibrated risk exceeds `threshold`, and every other metric of the run counts that as its answer. The
        threshold is set on validation: to keep the promise of `data.sensitivity` if you give one, and otherwise to the
        class's rate, which is best for balanced accuracy if the risks are true.
        `calibration_slope` is that of a logistic regression of the class on the log odds, and
        `calibration_intercept` is fitted with that slope held at 1. The predictive values hold only where the class is
        as common as in your test split.""",
        r"\text{sensitivity} = P(\text{flagged} \mid \text{positive}), \quad "
        r"\text{specificity} = P(\text{not flagged} \mid \text{negative})",
    ),
    "comparators": About(
        """Each column of `data.comparators` gets the rates of `operating_point`, its ROC area and average precision.
        Validation says whether its high or its low values mean the positive class, and sets its threshold.""",
        r"\text{flagged} = [\pm \text{column} > \text{threshold}]",
    ),
    "ordered_classes": About(
        """A target with `kind: ordinal` gets these. Each class counts as its place in the order, from 0. The kappa is
        Cohen's, with quadratic weights. Training doesn't use the order.""",
        r"\kappa = 1 - \frac{\mathrm{mean}_i \, (\hat y_i - y_i)^2}{\mathrm{mean}_{i,j} \, (\hat y_i - y_j)^2}",
    ),
    "baselines": About(
        """Every replicate gets three references, each with the same scores as a model. `majority` always answers the
        commonest training class, or the mean. `probe` is a linear model on the backbone's features. `concepts` is a
        linear model or a forest on the true concepts. They are fitted on at most 10,000 training samples, and their
        settings are chosen on validation. `probe_concept_macro_f1` is the concept F1 without a concept predictor: each
        sample gets the commonest training values of the class that the probe gives it. `balanced_samples` is
        what the split is worth for a mean over its C classes.""",
        r"\text{balanced samples} = C^2 \big/ \sum_y 1 / n_y",
    ),
    "questions": About(
        """For `evidence`: an expert is asked by the policy `information` until the model's confidence reaches τ. That
        is the lowest at which validation reaches the target accuracy. If none does, it is the lowest at which
        validation is most accurate. `_checked` is the mean number of questions.""",
        r"\text{stop once } \max_y q(y) \ge \tau",
    ),
    "best_policy": About(
        """Every built-in policy that suits the model, but for the oracle, is tried on validation, and so is
        `confidence` with realignment. Each asks for one group of concepts at a time, and ignores costs. `tried@POLICY`
        is its area there. The best is then scored: by its area, and by the questions after which half of the model's
        errors are gone. That is n/a if they never are. A poor model has easy errors, so that count compares policies
        and not models. The `erring_` forms have an expert who is wrong one time in ten.

        `validation`, `ectp`, `eudtp` and `coop` try out answers. That is cheap for `evidence`, and for a built-in model
        with a linear head. Any other model must run once for each, and such a policy is left out if that takes over
        200 runs.""",
        r"\min \{ k : \mathrm{error}(k) \le \mathrm{error}(0) / 2 \}, \text{ along straight lines between whole } k",
    ),
    "side_channel": About(
        "For `evidence`: the accuracy of one model with and without its side channel s.",
        r"\text{shut: } s_y(x) = 0",
    ),
    "policy:prefix": About(
        "The area under a correction curve. `correction_auc@POLICY` is that of any other policy.",
        r"\frac{1}{K} \sum_{k=1}^{K} \frac{\mathrm{accuracy}(k - 1) + \mathrm{accuracy}(k)}{2}",
    ),
    "imbalance": About(
        """Every replicate gets these, with tables by class, by concept and by the values of each nuisance. `auroc` and
        `average_precision` set each class against the rest. They and `balanced_accuracy` are means over the classes
        that occur in the split. `task_ece` has 15 bins. `concept_macro_f1` averages over a concept's values, then
        concepts.""",
        r"\text{balanced accuracy} = \mathrm{mean}_y \, P(\hat y = y \mid y)",
    ),
    "calibration": About(
        "Means over concepts, on every sample. ECE has 15 bins, and the Brier score is summed over a concept's values.",
        r"\mathrm{ECE} = \sum_b \frac{n_b}{n} \left| \mathrm{accuracy}_b - \mathrm{confidence}_b \right|",
    ),
    "urr": About(
        """How much of a nuisance n the codes reveal beyond the true concepts, on at most 10,000 samples. It is a mean
        over nuisances, and isn't clipped. The entropies are the test cross-entropies of probes with two layers of 128
        units, which are fitted on train and stopped on validation. Probes give a lower bound, so a negative value means
        that one failed.

        `_cap` is the most that it could be; under 5%, the report says that there is nothing to measure. `_floor` is on
        shuffled codes, `_sampled` on codes with their training noise, and `_entropy` by the probes' own confidence.
        `true_concept_score` is the accuracy of a lookup table, a linear model or a forest on the true concepts.""",
        r"\mathrm{URR} = \frac{H(n \mid c) - H(n \mid c, z)}{H(n)}",
        MINIMAL,
        """We score the probes on held-out labels. Validation also chooses among three views of the codes: as they are,
        at a lower gain, and only the entries that pass an F-test, which finds a leak in one entry of hundreds.""",
    ),
    "urr_authors": About(
        """URR by its authors' estimator, and the only one shown beside their values. Its probes have no validation
        stop, and it reads no test label, so it counts their overconfidence as leakage.""",
        r"H(n \mid \cdot) \approx \text{the mean entropy of a probe's predictions}",
        MINIMAL,
    ),
    "cka": About(
        "How alike the centred codes Z and true concepts C are, on at most 10,000 samples. Higher is closer.",
        r"\mathrm{CKA} = \frac{\|Z^\top C\|_F^2}{\|Z^\top Z\|_F \, \|C^\top C\|_F}",
        "Kornblith et al. (2019), Similarity of Neural Network Representations Revisited",
    ),
    "disentanglement": About(
        """Whether each code matters to one concept only, on at most 10,000 samples. P holds a code's shares of the
        weights of one cross-validated Lasso a concept, and ρ its share of all weights.""",
        r"\sum_i \rho_i \, (1 - H_K(P_i))",
        "Eastwood and Williams (2018), A Framework for the Quantitative Evaluation of Disentangled Representations",
        "A code that is a vector counts by its first principal component.",
    ),
    "deletion": About(
        """Whether a concept's maps show where the model looks, on 20 images. Hiding the top tenth of a map moves the
        concept's logit away from its predicted value, and hiding a random tenth moves it either way. A concept's score
        is the ratio of those two means, and the metric is the median over the concepts. `concepts_with_a_place` is the
        share that reach 3. ε is a thirtieth of the logit's size, and at least 1/30, so a map that barely moves its
        concept fails. It costs about four passes through the encoder for each image and concept.""",
        r"\frac{\mathbb{E}\,\Delta(\text{top tenth})}{\mathbb{E}\max(|\Delta(\text{random tenth})|, \epsilon)}",
        "The maps are integrated gradients (Sundararajan, Taly and Yan, 2017), by Captum",
    ),
    "ois": About(
        """The oracle impurity score, on at most 10,000 samples. Lower is purer. π holds the ROC area of predicting each
        concept from each code, and π* the same from each true concept.""",
        r"\mathrm{OIS} = \frac{2 \, \|\pi - \pi^*\|_F}{D}",
        _IMPURITY,
        "One probe of 32 units for each code predicts all concepts. Continuous concepts are cut at their median.",
    ),
    "bypass": About(
        """The accuracy that doesn't pass through the concepts. It is what a model loses when each sample gets the
        prediction of another sample with the same true concepts. `corrected_bypass` is the same with every concept
        corrected. It reads only predictions, so it sees side channels too, and doesn't grow with a code's width.

        Where concepts are badly predicted or partly unknown, even a pure model is above 0, so set `hard` beside it.
        That model can't bypass its concepts, so its score shows the metric's noise. Where the concepts determine the
        class, it is near 0 for every model. It is n/a unless 30 samples share their concepts with another.""",
        r"\mathrm{bypass} = P(\hat y_i = y_i) - P(\hat y_j = y_i), \quad j \ne i, \; c_j = c_i",
    ),
    "nis": About(
        """The niche impurity score, on at most 10,000 samples. Lower is purer, and chance gives 0.475. A concept's
        niche is the codes whose correlation with it exceeds β in size. One MLP, which isn't retrained, predicts each
        concept with its niche set to the mean. `nis_floor` is the true concepts' own score.""",
        r"\mathrm{NIS} = \int_0^{0.95} \mathrm{mean}_j \, \mathrm{AUROC}(c_j \mid \text{no niche}) \, d\beta",
        _IMPURITY,
        "We follow the definition. The authors' code for vectors scores the niche itself, so published values differ.",
    ),
    "ctl": About(
        """Concept-task leakage: what a concept's predicted probability says of the label beyond its true value, by
        Ross's estimator on at most 1,000 samples. `ctl_floor` is the same after shuffling each probability among the
        samples that share its concept's value.""",
        r"\mathrm{CTL} = \mathrm{mean}_j \frac{\max(0, I(p_j; y) - I(c_j; y))}{H(y)}",
        _PARISINI,
        "Continuous concepts are left out. Embeddings and side channels aren't seen; `bypass` sees them.",
    ),
    "icl": About(
        """Interconcept leakage: what two concepts' probabilities share beyond their true values, by Kraskov's estimator
        on at most 1,000 samples. N is the mutual information, divided by the geometric mean of each one's own.
        `icl_floor` is as for CTL.""",
        r"\mathrm{ICL} = \mathrm{mean}_{i<j} \max(0, N(p_i, p_j) - N(c_i, c_j))",
        _PARISINI,
        "The mean is over at most 100 seeded pairs.",
    ),
    "anec": About(
        """The accuracy of a sparse linear head on the codes, with so many weights a class. `anec_5` keeps five. The
        `_random` forms use 512 random projections of the features, which a real concept layer should beat. It needs one
        number a concept.""",
        r"\mathrm{ANEC} = \mathrm{mean}_{m = 5, 10, \ldots, 30} \; \mathrm{accuracy}(m \text{ weights a class})",
        "Srivastava et al. (2024), VLG-CBM: Training Concept Bottleneck Models with Vision-Language Guidance",
        "The elastic-net path is fitted by accelerated proximal gradient, on at most 10,000 samples.",
    ),
    "stopping_rule": About(
        """An expert corrects one level after another, and stops once the head is confident enough. Each threshold τ is
        set on validation for a target accuracy. `_checked` is the mean number of concepts that this takes, and
        `_fixed_accuracy` what a fixed budget of that cost reaches.""",
        r"\text{stop at the first level } d \text{ with } \max_y q_d(y) \ge \tau_d",
        MATRYOSHKA,
        "The paper stops once the answer is right, which nobody knows in use. The `lazy` metrics give that oracle too.",
    ),
}
