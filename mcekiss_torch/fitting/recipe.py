"""Every tuned constant of a fit. They come from training people of VIPeR and Market-1501."""

# What is held in memory, however many rows there are.
#: Raw rows, for the components and the held-out scores: at most so many, and so many bytes.
SAMPLE_ROWS, SAMPLE_BYTES = 4096, 700 << 20
#: Reduced rows, for the steps on the eigenvectors and for the threshold.
KEPT_ROWS = 16384
#: A sample takes at least so many rows of an identity that has them.
ROWS_PER_IDENTITY = 6
#: Bytes of sums per identity, camera and group. More identities than fit are read in several waves.
CLASS_SUM_BYTES = 96 << 20
#: Rows per matrix product, and per block of a fold's gallery.
CHUNK_ROWS, SEARCH_ROWS = 2048, 512

# The reduction.
#: All parts' components hold about this many numbers, within these ranks.
PROJECTION_BUDGET, LEAST_RANK, MOST_RANK = 62_000_000, 640, 1024
#: The sketch's width times the rows, within these widths: fewer rows leave more outside.
SKETCH_BUDGET, LEAST_SKETCH, MOST_SKETCH = 1_000_000, 64, 768
#: A matrix of more entries is rounded, so that a file holds it exactly in less space: to half
#: precision, and above the second to whole numbers up to `LEVELS`, which take four bits.
LARGE, HUGE, LEVELS = 1 << 18, 1 << 21, 7
#: The tail's eigenvalues are estimated from so many of the sketch's columns.
TAIL_COLUMNS = 16
#: Below this many columns, a block's length may be what tells identities apart.
WIDE_BLOCK = 32

# Held-out identities.
FOLDS, LEAST_FOLD_IDENTITIES, FOLD_ROWS, VALIDATION_ROWS = 5, 3, 1500, 3000
#: With fewer identities, none can be held out.
LEAST_IDENTITIES = 3
#: The share of an identity's cameras, groups or rows that stand for later photos in one fold.
SPARED_SHARE = 0.25
#: Gains in standard errors: for Euclidean over cosine, for steps and forms, and for the shape.
SLIGHT_EVIDENCE, SOME_EVIDENCE, CLEAR_EVIDENCE, LEAST_GAIN = 0.5, 1.0, 2.0, 1e-4
#: The plain distances are also compared in one gallery of so many rows, since small folds are easy.
POOLED_ROWS = 384
#: If Σ₁'s unevenness is above this, of 1 for a sphere, a tie within so much mAP goes to the fit.
UNEVEN, TIE = 1.25, 0.01
#: In a tie Σ₀ may say little about new people, so γ falls by this factor unless that clearly hurts.
MILDER = 0.5

# The closed form.
#: The floor starts at this many mean eigenvalues, times the rank over the rows.
START_FLOOR = 0.7
#: It moves by these factors. Columns on very different scales show no gain short of a leap.
FLOOR_FACTORS, LEAST_FLOOR, MOST_FLOOR = (3.0, 1 / 3, 1e-3), 1e-7, 100.0
#: While the start scores above this mAP, the folds are made harder by this factor, so many times.
EASY, STRETCH, MOST_STRETCHES = 0.95, 1.5, 3
#: γ starts at 1 less this over the identities: so few people say nothing about how others differ.
TOO_FEW_FOR_NEGATIVES = 5
#: It can only fall, by these factors: small folds flatter a metric that ignores the tail.
NEGATIVE_FACTORS = (0.6, 0.0)
#: The floor's unit is at least this share of Σ₁'s mean. The psd forms drop axes below the second.
LEAST_UNIT, NO_WEIGHT = 0.01, 1e-5

# Steps on the eigenvalues, on held-out rows.
VALUE_STEPS, VALUE_LR = 30, 0.06
#: Many held-out pairs are errors; the offset keeps them on the sigmoid's slope.
VALUE_LOSS = {"xi": 10 / 3, "offset": 2.0, "softness": 0.15}
#: The penalty on the squared correction, times the root of the identities.
VALUE_PULL = 0.035
#: How much more slowly the two spectra part than they move together.
PARTING_RATE = 0.3
#: The most log-height above the floor that a correction tells apart, and that trait's scale.
MOST_HEIGHT, HEIGHT_SCALE = 5.0, 0.5

# Steps on the eigenvectors, on noisy training rows.
VECTOR_LOSS = {"xi": 5.0, "softness": 0.1}
#: Adam's rate is the first over the root of the rank.
VECTOR_LR, VECTOR_DECAY, VECTOR_AVERAGING = 0.07, 1e-3, 0.25
#: The noise's variance, in floors.
VECTOR_NOISE = 1.5
VECTOR_BATCH, VECTOR_ROUND, MOST_VECTOR_STEPS = 576, 25, 600
#: So many folds decide when to stop: once a round adds less mAP than this.
VECTOR_FOLDS, LEAST_ROUND_GAIN = 2, 0.01
#: The fit on all the rows takes so many times the steps that suited the folds.
FINAL_STEPS = 1.25
#: With fewer rows than either, the steps cost much time and gain nothing.
LEAST_VECTOR_ROWS, LEAST_ROWS_PER_RANK = 1200, 4

# Gallery offsets.
#: The cohort's rows, in the saved metric and in a fold's.
COHORT_ROWS, FOLD_COHORT_ROWS = 512, 192
#: The ridge under which other identities explain a row, in mean squared lengths.
COHORT_RIDGE = 0.1
#: The traits' weights start here if rows can lie outside the fitted span, and else at zero.
#: The last is over the identities: all new rows share the error in a few people's mean.
START_OFFSETS = (0.5, 0.0, 0.9, 0.2, 1.0)
#: They are fitted through a softmax over scores of unit deviation, with about this factor.
SHARPNESS, SHARPNESS_DEVIATION = 4.0, 2.0
#: The most queries of a fold that take part.
OFFSET_QUERIES = 96

# Shorter vectors.
#: They are fitted on so many rows, and for `dims` on as many with shuffled parts at this weight.
NARROWING_ROWS, SHUFFLED = 1024, 0.5
#: A gallery keeps so many columns, a byte each: with its path, an image takes under 4 kB.
GALLERY_COLUMNS = 3700

# Verdicts.
#: Calibration searches up to so many training rows; the second compare two metrics' scales.
KNOWN_ROWS, SCALE_ROWS = 2048, 256

# A fit without labels.
#: Rows to sample, components per block, and the fewest rows to group.
GUESS_ROWS, GUESS_RANK, LEAST_UNLABELLED = 1536, 256, 8
#: Rounds of grouping: by nearness, which shows how large the groups are, and then by company.
NEARNESS_ROUNDS, COMPANY_ROUNDS = 2, 2
#: Σ₁ starts as so many times all the variance. The floor, in mean eigenvalues, and γ.
FIRST_SPREAD, GUESS_FLOOR, GUESS_NEGATIVE_WEIGHT = 1.5, 0.25, 0.9
#: A network's own output counts so much against another block.
OUTPUT_WEIGHT = 2.5
#: A camera's mean is shrunk as if it had so many more rows, all at the common mean.
CAMERA_INERTIA = 20
#: Rows are levelled by how near this share of the others lie.
GUESS_NEAR_SHARE = 0.05
#: A match lies this many times as far below the middle distance as the nearest of Gaussian ones.
GUESS_STRICTNESS = 1.15
#: Rows of one camera or group are set so many deviations farther apart.
VIEW_PENALTY = 2.2
#: A row's company is so many times a group's size, up to so many, with this penalty in its camera.
COMPANY_FACTOR, MOST_COMPANY, CAMERA_PENALTY = 1.5, 21, 1.0
#: It is averaged over this share of the nearest, in codes this wide. Groups overlap by the last.
CLOSEST_SHARE, CODE_WIDTH, LEAST_OVERLAP = 0.2, 512, 0.4

# The baselines. The paper fixes its 40 dimensions, and XQDA's authors the ridge.
PAPER_PCA, PAPER_RANK, PAPER_XI, PAPER_STEPS, PAPER_LR = 40, 30, 0.03, 50, 0.1
PAPER_BATCH, XQDA_PCA, XQDA_RIDGE, XQDA_LEAST = 2048, 2048, 0.001, 0.001
#: A plain distance that wins can be trained further: along all columns, or so many of wide rows.
PLAIN_RANK = 32
